"""Meeting the other ranks, and making the process groups that join them."""

import logging
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from headrace_workers.model.shard import Shard
from headrace_workers.ranks.channel import Channel
from headrace_workers.ranks.member import LOOPBACK, Member
from headrace_workers.ranks.watch import Watch
from headrace_workers.startup.hardware import Hardware, find_hardware, least_of

log = logging.getLogger(__name__)

# An idle follower waits in a broadcast, and it is the watch that finds a rank which is gone.
_NO_TIMEOUT = timedelta(days=3650)
_STORE_TIMEOUT = timedelta(days=1)
# NCCL's watchdog would abort the process, with its jobs in hand and its cause untold.
_QUIET_WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


@dataclass(frozen=True)
class Ranks:
    """A worker's ranks, as one of them sees them."""

    shard: Shard  # its group carries the model's collectives
    steps: Channel  # for the engine's thread
    adapters: Channel  # for the thread that loads them
    watch: Watch
    hardware: Hardware  # this rank's device, with no more memory than every rank can count on
    capturable: bool  # whether a CUDA graph can hold the collectives


def join(member: Member, device: str | None) -> Ranks:
    """To be called on the engine's thread. Returns when every rank has called it."""
    os.environ.update(_QUIET_WATCHDOG)
    if not member.spans_machines:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    store = _open_store(member)
    member.watch.start(PrefixStore("watch", store.clone()))  # type: ignore[attr-defined]
    hardware = find_hardware(device)
    dist.init_process_group(
        "gloo", store=store, rank=member.rank, world_size=member.size, timeout=_NO_TIMEOUT
    )
    steps, adapters = Channel(_new_group("gloo")), Channel(_new_group("gloo"))

    identities = steps.gather(_identity(hardware))
    sharers = identities.count(identities[member.rank])
    if not hardware.is_gpu and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
    backend = _choose_backend(steps.gather(hardware), identities)
    shard = Shard(member.rank, member.size, _new_group(backend))
    with member.watch.deadline(f"the first collective over {backend}"):
        _exercise(shard, hardware.device)
    log.info("Joined %d ranks over %s.", member.size, backend)

    hardware = find_hardware(str(hardware.device))  # now that NCCL has taken its buffers
    hardware = least_of(hardware, steps.gather(hardware.shared_by(sharers)))
    return Ranks(shard, steps, adapters, member.watch, hardware, capturable=backend == "nccl")


def _open_store(member: Member) -> Store:
    if member.port is None:
        store: Store = next(rendezvous("env://", timeout=_STORE_TIMEOUT))[0]
        return store
    # Left to bind its own socket, the store would listen on every address.
    return TCPStore(
        LOOPBACK,
        member.port,
        is_master=member.rank == 0,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=member.listener.detach() if member.listener else None,
    )


def _new_group(backend: str) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=_NO_TIMEOUT)
    return group


def _identity(hardware: Hardware) -> str:
    """Equal for ranks that share a device."""
    if hardware.is_gpu:
        return str(torch.cuda.get_device_properties(hardware.device).uuid)
    return socket.gethostname()


def _choose_backend(devices: list[Hardware], identities: list[str]) -> str:
    if not all(device.is_gpu for device in devices):
        return "gloo"
    if len(set(identities)) < len(identities):
        reason = "NCCL refuses ranks that share a GPU"
    elif not dist.is_nccl_available():
        reason = f"torch {torch.__version__} was built without NCCL"
    else:
        return "nccl"
    log.warning("Using gloo and no CUDA graphs, which is far slower: %s.", reason)
    return "gloo"


def _exercise(shard: Shard, device: torch.device) -> None:
    """NCCL connects at the first use of each algorithm, and chooses among them by size."""
    for rows in (1, 4096) if device.type == "cuda" else (1,):
        shard.all_gather(shard.all_reduce(torch.zeros(rows, 1024, device=device)))
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
