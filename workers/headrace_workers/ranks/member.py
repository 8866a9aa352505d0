"""What a process knows of its worker's ranks before it has met them. This does not import torch."""

import socket
from dataclasses import dataclass

from headrace_workers.ranks.watch import Watch

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Member:
    rank: int
    size: int
    watch: Watch
    spans_machines: bool = False
    port: int | None = None  # of rank 0's rendezvous store, on loopback. None: torchrun has one
    listener: socket.socket | None = None  # rank 0's, which listens on that port already
