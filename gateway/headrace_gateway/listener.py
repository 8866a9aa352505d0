"""The gateway's listening socket."""

import errno
import ipaddress
import socket

from headrace_gateway.settings import GatewayCannotStart

_UNACKNOWLEDGED_MS = 60_000  # after this, the system closes on a client that reads nothing


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        advice = "Choose another --host or --port."
        if error.errno == errno.EADDRINUSE:
            advice = "Stop the program that holds the port, or choose another with --port."
        words = str(error.strerror).partition(" (while")[0]
        raise GatewayCannotStart(f"Cannot listen on {host}:{port}: {words}. {advice}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, _UNACKNOWLEDGED_MS)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
