"""`headrace worker` as one rank: alone, with children, as a child, or under torchrun."""

import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from headrace import logs
from headrace.devices import divide_devices, rank_devices, size_given
from headrace.options import LogFlags, WorkerFlags, as_environment
from headrace.process import CommandFailed, exit_with_supervisor
from headrace.roles import supervise_worker, worker_settings
from headrace.supervisor import HEADRACE, Child
from headrace_queue.preflight import WORKER_COMMANDS, check
from headrace_workers.errors import RankSilent
from headrace_workers.follower import Follower
from headrace_workers.ranks.member import LOOPBACK, Member
from headrace_workers.ranks.watch import Watch
from headrace_workers.startup.services import WorkerSettings
from headrace_workers.worker import Worker

log = logging.getLogger(__name__)

_CHILD_VARIABLE = "HEADRACE_CHILD_RANK"  # its rank, the port of rank 0's store, and rank 0's pid


def run_worker(model: str, redis_url: str, flags: WorkerFlags, log_flags: LogFlags) -> None:
    if _CHILD_VARIABLE in os.environ:
        _run_as_child(model, redis_url, flags, log_flags)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        _run_under_torchrun(model, redis_url, flags, log_flags)
    else:
        check(redis_url, WORKER_COMMANDS)
        if size_given(flags) != 1:
            flags = divide_devices(model, flags)[0]
        if len(rank_devices(flags)) == 1:
            supervise_worker(Worker(worker_settings(model, redis_url, flags)))
        else:
            _run_with_children(model, redis_url, flags, log_flags)


def _run_with_children(model: str, redis_url: str, flags: WorkerFlags, log_flags: LogFlags) -> None:
    if sys.platform == "win32":
        raise CommandFailed("A model cannot span GPUs on Windows, which has no NCCL. Use WSL.")
    devices = rank_devices(flags)
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))
        children: dict[int, Child] = {}
        for rank in range(1, len(devices)):
            environment = as_environment(log_flags, flags) | {
                "HEADRACE_REDIS_URL": redis_url,
                _CHILD_VARIABLE: f"{rank} {port} {os.getpid()}",
            }
            command = [*HEADRACE, "worker", "--", model]
            children[rank] = Child("process", command, environment, scratch / str(rank))
            stack.callback(children[rank].stop, wait_s=0)

        def find_death() -> str | None:
            for rank, child in children.items():
                if not child.running:
                    return f"Rank {rank} failed. {child.cause_of_death()}"
            return None

        watch = Watch(0, len(devices), flags.step_timeout, find_death)
        member = Member(0, len(devices), watch, port=port, listener=listener)
        settings = worker_settings(model, redis_url, replace(flags, device=devices[0]))
        supervise_worker(Worker(settings, member=member))


def _run_as_child(model: str, redis_url: str, flags: WorkerFlags, log_flags: LogFlags) -> None:
    exit_with_supervisor()
    rank, port, parent = map(int, os.environ[_CHILD_VARIABLE].split())
    devices = rank_devices(flags)
    member = Member(rank, len(devices), Watch(rank, len(devices), flags.step_timeout), port=port)
    settings = worker_settings(model, redis_url, replace(flags, device=devices[rank]))
    try:
        _follow(settings, member, log_flags)
    except RankSilent as silence:  # it is frozen, and would hold its GPU for ever
        log.error("%s Ending the worker.", silence)
        os.kill(parent, signal.SIGKILL)
        raise


def _run_under_torchrun(
    model: str, redis_url: str, flags: WorkerFlags, log_flags: LogFlags
) -> None:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
    if size_given(replace(flags, device=None)) not in (None, size):
        raise CommandFailed(
            f"torchrun started {size} ranks, but the flags ask for another number. Leave "
            "--tensor-parallel-size and --sharded out."
        )
    if flags.device in (None, "cuda"):
        device: str | None = f"cuda:{local_rank}"
    elif flags.device == "cpu":
        device = "cpu"
    elif len(rank_devices(flags)) == local_size:
        device = rank_devices(flags)[local_rank]
    else:
        raise CommandFailed(
            f"--device is {flags.device}, but torchrun started {local_size} ranks on this machine. "
            "Give a device for each, or leave it out."
        )
    member = Member(rank, size, Watch(rank, size, flags.step_timeout), size > local_size)
    settings = worker_settings(model, redis_url, replace(flags, device=device))
    if rank:
        _follow(settings, member, log_flags)
    else:
        check(redis_url, WORKER_COMMANDS)
        supervise_worker(Worker(settings, member=member))


def _follow(settings: WorkerSettings, member: Member, log_flags: LogFlags) -> None:
    logs.configure(f"rank {member.rank}", log_flags.log_json, log_flags.debug)
    if not log_flags.debug:
        logging.disable(logging.WARNING)  # rank 0 says the same
    # systemd and torchrun signal every process, and rank 0 needs the others to finish its jobs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    Follower(settings, member).run()
