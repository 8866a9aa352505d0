"""The tensors of a checkpoint, by name, whichever files hold them."""

import hashlib
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import SafetensorError, safe_open

from headrace_workers.checkpoint.files import refuse_lfs_pointer, weight_files
from headrace_workers.errors import StartupError

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}

# Experts' tensors can number 100,000, so each expert is known by its down projection's weight.
_LEFT_OUT_OF_FINGERPRINT = re.compile(
    r"\.experts\.\d+\.(?!(down_proj|w2)\.(weight|weight_packed|qweight)$)"
)


@dataclass(frozen=True, slots=True)
class Blocks:
    """How a GGUF tensor is quantized. Its shape counts weights, but it is read as rows of bytes."""

    type: str  # such as Q4_K
    columns: torch.Tensor | None = None  # the stored input for each of ours; groups move whole


@dataclass(frozen=True, slots=True)
class Stored:
    dtype: torch.dtype | None  # None: one that we cannot read
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    blocks: Blocks | None = None

    def slice(self, axis: int, start: int, stop: int) -> "Stored":
        """Part of the tensor. Files are mapped into memory, so the rest need not be read."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(
            self, shape=shape, read=lambda: self.read().narrow(axis, start, stop - start)
        )


class TensorStore:
    """Opening reads only the headers. Where the files are not `fetched`, that is all there is."""

    def __init__(self, tensors: Mapping[str, Stored], fetched: bool = True) -> None:
        self.tensors, self._fetched = tensors, fetched
        self._compared: dict[tuple[str, str], bool] = {}  # each survey asks, and then the loader

    @classmethod
    def open(cls, folder: Path) -> "TensorStore":
        return cls.of_files(weight_files(folder))

    @classmethod
    def of_files(cls, paths: Iterable[Path]) -> "TensorStore":
        tensors: dict[str, Stored] = {}
        homes: dict[str, Path] = {}
        for path in paths:
            refuse_lfs_pointer(path)
            found = _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
            twice = next((name for name in found if name in tensors), None)
            if twice:
                raise StartupError(
                    f"Both {homes[twice].name} and {path.name} in {path.parent} hold {twice}. "
                    "Keep one set of weights in the folder."
                )
            tensors |= found
            homes |= dict.fromkeys(found, path)
        return cls(tensors)

    @classmethod
    def of_headers(cls, headers: Mapping[str, tuple[str, tuple[int, ...]]]) -> "TensorStore":
        """From each tensor's type, as safetensors names it, and its shape."""

        def not_fetched() -> NoReturn:
            raise StartupError("The weights have not been fetched.")

        tensors = {
            name: Stored(DTYPES.get(dtype), shape, not_fetched)
            for name, (dtype, shape) in headers.items()
        }
        return cls(tensors, fetched=False)

    def may_be_zeros(self, name: str) -> bool:
        stored = self.tensors[name]
        return stored.dtype is not None and not (self._fetched and stored.read().any())

    def differ(self, first: str, second: str) -> bool:
        """Whether both are stored, and are known not to be copies of each other."""
        a, b = self.tensors.get(first), self.tensors.get(second)
        if a is None or b is None:
            return False
        if a.dtype is None or (a.dtype, a.shape) != (b.dtype, b.shape):
            return True
        if (first, second) not in self._compared:
            self._compared[first, second] = self._fetched and not torch.equal(a.read(), b.read())
        return self._compared[first, second]

    def fingerprint(self) -> bytes:
        """Tells fine-tunes apart by the first bytes of the tensors, without reading them all."""
        digest = hashlib.sha256()
        for name, stored in sorted(self.tensors.items()):
            digest.update(f"{name}{stored.shape}".encode())
            if stored.dtype is not None and not _LEFT_OUT_OF_FINGERPRINT.search(name):
                digest.update(stored.read().reshape(-1)[:256].view(torch.uint8).numpy().tobytes())
        return digest.digest()


def _safetensors(path: Path) -> dict[str, Stored]:
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from error
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: Stored(
            DTYPES.get(h.get_dtype()), tuple(h.get_shape()), partial(file.get_tensor, name)
        )
        for name, h in headers.items()
    }


def _pickled(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        mappable = file.read(2) == b"PK"  # files from before torch 1.6 are not zip archives
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        raise StartupError(
            f"{path} is not a plain file of tensors, and Headrace runs no code from a checkpoint. "
            "Use a safetensors copy of the model."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise _unreadable(path, error) from error
    if not isinstance(content, Mapping):
        raise StartupError(
            f"{path} holds a {type(content).__name__}, not tensors by name. "
            "Save the model with save_pretrained."
        )
    return {
        name: Stored(tensor.dtype, tuple(tensor.shape), tensor.detach)
        for name, tensor in content.items()
        if isinstance(tensor, torch.Tensor)
    }


def _unreadable(path: Path, error: Exception) -> StartupError:
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        has_header = file.read(1) == b"{"
    cut_short = size < 8 or "not fully covered" in str(error) or "central directory" in str(error)
    if cut_short or (has_header and size < 8 + header_bytes):
        finding = f"is truncated or damaged: its {size:,} bytes do not match its own index"
    else:
        finding = f"({size:,} bytes) cannot be read"
    return StartupError(f"{path} {finding} ({str(error)[:200]}). Download it again.")
