"""The start of a GGUF file: its settings, and where each tensor lies. This needs no more of it."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from headrace_workers.checkpoint.files import refuse_lfs_pointer
from headrace_workers.errors import StartupError

ROPE_DIVISORS = "rope_freqs.weight"  # the one tensor that belongs in a config

_MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")


class Truncated(StartupError):
    pass


@dataclass(frozen=True)
class Entry:
    """A tensor in the index."""

    file: str
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    settings: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def file_bytes(self) -> int:
        return max((entry.stop for entry in self.entries.values()), default=0)


def read_header(path: Path, file: str, origin: str) -> Header:
    """`path` has the first bytes of `file`, which messages call `origin`."""
    refuse_lfs_pointer(path)
    with path.open("rb") as opened:
        start = opened.read(len(_MAGIC))
    if not _MAGIC.startswith(start):
        raise StartupError(
            f"{origin} is not a GGUF file: it starts with {start!r}. Download it again."
        )
    try:
        if start != _MAGIC:
            raise EOFError
        reader = _Reader(path)
        settings = {name: _value(field) for name, field in reader.fields.items()}
        entries = {own.name: _entry(own, file, int(reader.data_offset)) for own in reader.index}
    except (EOFError, struct.error) as error:
        raise Truncated(
            f"{origin} is truncated or damaged: its {path.stat().st_size:,} bytes end within its "
            "header. Download it again."
        ) from error
    except (ValueError, KeyError, RecursionError) as error:
        raise StartupError(
            f"The header of {origin} cannot be read ({error}). Download it again, or use another "
            "copy of the model."
        ) from error
    return Header(settings, entries)


class _Reader(GGUFReader):
    """The package's own stops at nothing short of a whole file, and makes an array of each token,
    which takes it 10 s for Llama 3. This one leaves the tensors alone, and reads a list at once."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_item, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        item, start = GGUFValueType(raw_item), orig_offs + 12
        if item == GGUFValueType.STRING:
            items, stop = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item], count)
            stop = start + items.nbytes
        return stop - orig_offs, [items], [0], [GGUFValueType.ARRAY, item]

    def _strings(self, offset: int, count: int) -> tuple[np.ndarray, int]:
        data, strings = self.data.data, []
        self._get(offset, np.uint64, count)  # there must be room for their lengths at least
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            if offset > len(data):
                raise EOFError
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(strings, dtype=object), offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.index = fields


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1].tolist()
    if field.types[0] == GGUFValueType.FLOAT32:  # its shortest decimal is what the config had
        return float(str(field.parts[-1][0]))
    return field.contents()


def _entry(field: ReaderField, file: str, data_offset: int) -> Entry:
    sizes, (raw_type,), (offset,) = (part.tolist() for part in field.parts[3:])
    if raw_type not in GGML_QUANT_SIZES:
        raise ValueError(f"{field.name} has the type {raw_type}, which is unknown")
    name = GGMLQuantizationType(raw_type).name
    weights, size = GGML_QUANT_SIZES[raw_type]
    if not sizes or not all(sizes) or sizes[0] % weights:
        raise ValueError(f"{field.name} has the sizes {sizes}, which make no blocks of {name}")
    start = data_offset + offset
    return Entry(file, name, tuple(sizes[::-1]), start, start + math.prod(sizes) // weights * size)
