"""What every format's reader is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.store import Stored, TensorStore

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# The tensors that a linear layer may have, each with the axis along which its outputs lie.
OUTPUT_AXES = {
    **dict.fromkeys(("weight", "weight_packed", "weight_zero_point", "bias"), 0),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "weight_scale_2"), 0),
    "weight_global_scale": 0,
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
}
GROUP_LISTS = ("g_idx", "weight_g_idx")
WHOLE_WORDS = 32  # so many codes fill whole words, whatever their width


class TensorProblem(Exception):
    """Something wrong with a layer's tensors. These are gathered, then reported together."""

    def __init__(self, *findings: str) -> None:
        self.findings = findings


@dataclass(frozen=True)
class Reading:
    """A linear layer whose tensors have the right names and shapes, and how to read it."""

    format: str
    detail: str
    kind: Kind | None  # None: dense
    groups: int  # scales for each output
    read: Callable[[], Quantized | torch.Tensor]
    group: int = 1  # inputs that share a scale
    block: tuple[int, int] = (1, 1)  # outputs and inputs that can only be read together
    act_order: bool = False  # the checkpoint says that a group's inputs are not neighbours


@dataclass(frozen=True)
class StoredLayer:
    tensors: Inventory
    settings: Config  # the checkpoint's word on its quantization; tensors outrank it
    name: str
    outputs: int
    inputs: int
    device: torch.device

    @property
    def exists(self) -> bool:
        return any(map(self.has, ("weight", "weight_packed", "qweight")))

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def find(self, part: str) -> Stored | None:
        """A part that is found counts as read. A reader must find every part that it knows of."""
        return self.tensors.claim(f"{self.name}.{part}")

    def need(self, *parts: str) -> list[Stored]:
        found = {part: self.find(part) for part in parts}
        missing = [part for part, stored in found.items() if stored is None]
        if missing:
            raise TensorProblem(*(f"{self.name}.{part} is missing" for part in missing))
        return [stored for stored in found.values() if stored]

    def expect(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> None:
        check(f"{self.name}.{part}", self.need(part)[0], dtypes, shape)

    def load(self, part: str) -> torch.Tensor:
        return self.need(part)[0].read().to(self.device)

    def made_of(self, parts: dict[str, Stored]) -> "StoredLayer":
        """The layer with these tensors in place of its own."""
        store = TensorStore({f"{self.name}.{part}": stored for part, stored in parts.items()})
        return replace(self, tensors=Inventory(store, Naming()))

    def group_list(self) -> torch.Tensor | None:
        """Each input's group, on the host, if the layer lists them."""
        stored = next(filter(None, map(self.find, GROUP_LISTS)), None)
        return stored.read().long() if stored else None

    def consecutive_groups(self, size: int) -> torch.Tensor:
        return torch.arange(self.inputs, device=self.device) // size

    def listed_groups(self, part: str, count: int) -> torch.Tensor:
        groups = self.load(part).long()
        low, high = int(groups.min()), int(groups.max())
        if low < 0 or high >= count:
            raise TensorProblem(
                f"{self.name}.{part} names groups {low} to {high}, but there are scales for {count}"
            )
        return groups

    def group_size(self, count: int, stated: int | None = None) -> int:
        """The size of `count` consecutive groups, of which the last may be short."""
        powers = [1 << n for n in range(self.inputs.bit_length())]
        even = None if self.inputs % count else self.inputs // count
        for size in (stated, *powers, even) if count > 1 else (self.inputs,):
            if size and size > 0 and -(-self.inputs // size) == count:
                return size
        raise TensorProblem(
            f"{self.name} has {count} groups, and nothing says how its {self.inputs} inputs "
            "divide among them"
        )

    def bits(self, part: str, words: int, codes: int, allowed: tuple[int, ...]) -> int:
        """The width of a code, from the number of 32-bit words that hold `codes` of them."""
        for bits in allowed:
            if words == words_for(codes, bits):
                return bits
        raise TensorProblem(
            f"{self.name}.{part} has shape {list(self.need(part)[0].shape)}, which fits no width "
            f"of {allowed} bits for the {self.outputs} x {self.inputs} layer in config.json"
        )


def check(
    name: str, stored: Stored, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> None:
    if stored.shape != shape:
        raise TensorProblem(
            f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
        )
    if stored.dtype not in dtypes:
        raise TensorProblem(f"{name} is {stored.dtype or 'of an unknown type'}, not {dtypes[0]}")


def size_along(stored: Stored, axis: int) -> int:
    """A matrix's size along an axis. Anything else gets 1, and fails its shape check later."""
    return max(stored.shape[axis], 1) if len(stored.shape) == 2 else 1


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def integer_kind(bits: int) -> Kind:
    return Kind.INT8 if bits > 4 else Kind.INT4


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes of each row of a matrix that is a bit stream, lowest bit first."""
    stream = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:  # the usual case, in far fewer launches
        return torch.stack([stream & 15, stream >> 4], dim=2).flatten(1)[:, :count]
    octets: torch.Tensor = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(
        1, (-1, bits)
    )
    codes = octets.new_empty(*octets.shape[:2], 8)
    for i in range(8):
        byte, offset = divmod(i * bits, 8)
        code = octets[..., byte] >> offset
        if offset + bits > 8:
            code |= octets[..., byte + 1] << (8 - offset)
        codes[..., i] = code & (2**bits - 1)
    return codes.flatten(1)[:, :count]
