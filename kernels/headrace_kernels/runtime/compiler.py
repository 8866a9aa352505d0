"""CUDA sources to machine code, through NVRTC and a cache on disk. Needs no GPU."""

import hashlib
import logging
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from headrace_kernels.runtime.errors import KernelError

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


@dataclass(frozen=True, slots=True)
class Variant:
    """A kernel, named as its source file is, with values for its compile-time constants."""

    name: str
    constants: tuple[tuple[str, int | str], ...]

    @property
    def source(self) -> str:
        defines = "".join(
            f"#define {name} {value if isinstance(value, str) else int(value)}\n"
            for name, value in self.constants
        )
        return f'{defines}#include "{self.name}.cu"\n'


@cache
def sources() -> dict[str, Path]:
    """Every CUDA source and header. They include each other by file name, so names are unique."""
    return {path.name: path for path in sorted(Path(__file__).parents[1].rglob("*.cu*"))}


def nvrtc_version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def compile_variant(variant: Variant, target: str) -> bytes:
    """Machine code for a target such as `sm_90a`, or PTX for one such as `compute_75`."""
    return _compile(variant, target, _options(target))[0]


def assembler_report(variant: Variant, target: str) -> str:
    """What ptxas says of the machine code that it makes."""
    return _compile(variant, target, [*_options(target), b"--ptxas-options=-v", b"--no-cache"])[1]


def _compile(variant: Variant, target: str, options: list[bytes]) -> tuple[bytes, str]:
    nvrtc, files = _nvrtc(), _files()
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(
            variant.source.encode(), b"variant.cu", len(files), list(files.values()), list(files)
        )
    )

    def fetch(size_of: Any, get: Any) -> bytes:
        buffer = bytearray(_checked(size_of(program))[0])
        _checked(get(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_report = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        report = raw_report.decode(errors="replace").rstrip("\0\n")
        if status:
            raise KernelError(f"NVRTC cannot compile {variant.name} for {target}:\n{report}")
        if target.startswith("compute_"):
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), report
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CodeCache:
    """Compiled kernels, each in a file named by a hash of all that went into it.

    An entry starts with a digest of that name and its code, so one that is damaged or was
    copied from elsewhere is rebuilt. Writes are atomic renames, so processes need no lock.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or _default_folder()
        self._writable = True

    def get(self, variant: Variant, target: str) -> bytes:
        recipe = (variant.source, _files(), _options(target), nvrtc_version())
        key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
        path = self.folder / f"{variant.name}-{target}-{key}.bin"
        try:
            entry = path.read_bytes()
        except OSError:
            pass
        else:
            code = entry[_DIGEST_BYTES:]
            if entry[:_DIGEST_BYTES] == _digest(key, code):
                return code
            log.warning("The cached kernel %s fails its checksum; rebuilding it.", path)

        code = compile_variant(variant, target)
        if self._writable:
            self._write(path, _digest(key, code) + code)
        return code

    def _write(self, path: Path, entry: bytes) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as staging:
                draft = Path(staging, path.name)
                draft.write_bytes(entry)
                draft.replace(path)
        except OSError as error:
            self._writable = False
            log.warning(
                "Cannot write to %s (%s), so kernels are compiled at every start. "
                "Set HEADRACE_CACHE_DIR to a writable folder.",
                self.folder,
                error.strerror,
            )


def _default_folder() -> Path:
    chosen = os.environ.get("HEADRACE_CACHE_DIR")
    if chosen:
        return Path(chosen) / "kernels"
    # Unlike Path.home(), this does not raise for a container's user who has no home.
    home_cache = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home_cache) / "headrace" / "kernels"


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _options(target: str) -> list[bytes]:
    return [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"-default-device"]


@cache
def _files() -> dict[bytes, bytes]:
    return {name.encode(): path.read_bytes() for name, path in sources().items()}


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library itself loads at the first call
    except (ImportError, RuntimeError) as error:
        raise KernelError(
            f"NVRTC cannot be loaded: {error}. Install cuda-bindings and nvidia-cuda-nvrtc in "
            "the major version of torch's CUDA."
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise KernelError(f"NVRTC failed with {result[0].name}.")
    return result[1:]
