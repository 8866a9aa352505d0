"""The Redis of a `serve` that was given none: loopback, a free port, a random password."""

import json
import logging
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from headrace.process import CommandFailed
from headrace.supervisor import Child
from headrace_queue.connection import OLDEST_VERSION, RedisUnusable, check

log = logging.getLogger(__name__)

_START_S = 120.0  # it may have much to read back


def find_server() -> tuple[str, str] | None:
    """The path and version of a redis-server or valkey-server that is new enough."""
    for program in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
        try:
            words = subprocess.run(
                [program, "--version"], capture_output=True, text=True, timeout=10
            ).stdout
        except (OSError, subprocess.SubprocessError):
            words = ""
        version = re.search(r"v=((\d+)\.(\d+)\S*)", words)
        if version and (int(version[2]), int(version[3])) >= OLDEST_VERSION:
            return program, version[1]
        log.warning(
            "Not using %s: its version is %s, and 6.2 is needed.",
            program,
            version[1] if version else "unknown",
        )
    return None


def start_redis(scratch: Path) -> tuple[Child, str]:
    """The server, once it answers, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    password = secrets.token_hex(16)
    if server := find_server():
        log.info("Queue: a private %s %s.", Path(server[0]).name, server[1])
        settings = {
            "bind": "127.0.0.1",
            "port": port,
            "requirepass": password,
            "dir": json.dumps(str(scratch), ensure_ascii=False),
            "save": '""',
            "hz": 100,
        }
        conf = scratch / "redis.conf"
        conf.write_text("".join(f"{key} {value}\n" for key, value in settings.items()), "utf-8")
        child = Child(
            "Redis server", [server[0], str(conf)], {}, scratch / "redis.log", foreign=True
        )
    else:
        log.info("Queue: the built-in broker, as no redis-server or valkey-server is on PATH.")
        command = [sys.executable, "-P", "-m", "headrace", "broker", "--port", str(port)]
        child = Child("broker", command, {"HEADRACE_PASSWORD": password}, scratch / "broker")

    url, deadline_s = f"redis://:{password}@127.0.0.1:{port}", time.monotonic() + _START_S
    while child.running:
        try:
            check(url)
        except RedisUnusable:
            if time.monotonic() > deadline_s:
                child.stop()
                raise
            time.sleep(0.02)
        else:
            return child, url
    raise CommandFailed(f"{child.cause_of_death()}\nTo use another Redis, give --redis-url.")
