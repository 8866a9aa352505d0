"""The device that a worker will use, and why."""

import logging
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from headrace_kernels.runtime.gpu import OLDEST_CAPABILITY, capability_of
from headrace_workers.errors import StartupError

log = logging.getLogger(__name__)

OLDEST_DRIVER = 580  # the first for CUDA 13, with which the kernels are compiled

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    capability: int | None  # None: a CPU
    free_bytes: int
    total_bytes: int = 0  # of a GPU

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def within(self, share: float | None) -> "Hardware":
        """With no more than that share of a GPU's whole memory free."""
        if share is None or not self.is_gpu:
            return self
        return replace(self, free_bytes=min(self.free_bytes, int(share * self.total_bytes)))

    def shared_by(self, ranks: int) -> "Hardware":
        return replace(
            self, free_bytes=self.free_bytes // ranks, total_bytes=self.total_bytes // ranks
        )


def least_of(own: Hardware, ranks: Sequence[Hardware]) -> Hardware:
    """A rank's own device, with the least memory of any. Ranks that plan for that choose alike."""
    return replace(
        own,
        free_bytes=min(other.free_bytes for other in ranks),
        total_bytes=min(other.total_bytes for other in ranks),
    )


def find_hardware(wanted: str | None, quietly: bool = False) -> Hardware:
    if wanted is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", wanted):
        raise StartupError(f"--device is {wanted!r}. Give cpu, cuda or cuda:N.")
    if wanted == "cpu":
        return _cpu()
    if not torch.cuda.is_available():
        if wanted:
            raise StartupError(f"--device {wanted} cannot be used. {why_no_cuda()}")
        if not quietly:
            log.warning("Running on the CPU, which is slow. %s", why_no_cuda())
        return _cpu()

    index = int((wanted or "").partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device is {wanted}, but torch sees only cuda:0 to cuda:{count - 1}.")
    name, capability = torch.cuda.get_device_name(index), capability_of(index)
    if capability < OLDEST_CAPABILITY:
        raise StartupError(
            f"{name} is sm_{capability}, and Headrace's kernels need sm_{OLDEST_CAPABILITY} (a T4 "
            "or RTX 20) or newer. Use a newer card, or --device cpu."
        )
    torch.cuda.set_device(index)
    total = torch.cuda.get_device_properties(index).total_memory
    return Hardware(torch.device("cuda", index), name, capability, _free_gpu_bytes(index), total)


def nvidia_cards() -> list[str]:
    """What the driver itself reports, whatever torch thinks."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        report = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.replace(", ", ", driver ") for line in report.stdout.splitlines()]


def why_no_cuda() -> str:
    if not (cards := nvidia_cards()):
        return "torch sees no GPU, and nvidia-smi reports none."
    if torch.version.cuda is None:
        return (
            f"This machine has a GPU ({cards[0]}), but torch {torch.__version__} was built without "
            "CUDA. Install a build with it: pip install --force-reinstall torch "
            "--index-url https://download.pytorch.org/whl/cu130"
        )
    driver = re.search(r"driver (\d+)", cards[0])
    if driver and int(driver[1]) < OLDEST_DRIVER:
        return (
            f"This machine has a GPU ({cards[0]}), but Headrace needs NVIDIA driver "
            f"{OLDEST_DRIVER} or newer. Update the driver."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        words = str(error).strip()
    else:
        words = "no device is available"
    return (
        f"This machine has a GPU ({cards[0]}), but torch, built for CUDA {torch.version.cuda}, "
        f"says: {words}\nCheck CUDA_VISIBLE_DEVICES, and that the driver supports that CUDA."
    )


def _free_gpu_bytes(index: int) -> int:
    """A GPU that shares the host's memory counts the page cache as used, though it gives way."""
    if torch.cuda.get_device_properties(index).is_integrated:
        return _free_host_bytes()
    return torch.cuda.mem_get_info(index)[0]


def _cpu() -> Hardware:
    return Hardware(torch.device("cpu"), "CPU", None, _free_host_bytes())


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    try:  # a container's own limit
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]))
    except (OSError, ValueError, KeyError):
        pass
    return free
