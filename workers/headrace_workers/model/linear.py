"""Linear layers, dense or packed, and how a model asks for its weights."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import QuantizedRows, Rounding, quantize_rows
from headrace_kernels.experts.experts import Experts, Gating
from headrace_kernels.experts.route import Router
from headrace_kernels.gemm.embed import Table
from headrace_kernels.gemm.gemm import dense_gemm, gather, gemm, w8a16_gemm
from headrace_kernels.gemm.packing import Packed, pack
from headrace_kernels.gemm.quantized import Kind, Matrix, Quantized
from headrace_kernels.gemm.requantized import Requantized
from headrace_kernels.gemm.w8a8 import W8A8Matrix, can_multiply, w8a8_gemm
from headrace_kernels.lora.lora import LoraStack
from headrace_kernels.lora.tiles import AdapterTiles
from headrace_workers.checkpoint.cut import UNCUT, Cut
from headrace_workers.checkpoint.experts import ExpertLayout
from headrace_workers.checkpoint.quantize import MODES, quantize
from headrace_workers.model.shard import Shard

_MAX_OWN_HEAD_ROWS = 8  # with more, cuBLAS reads a dense output head faster than `gemm.cu` does


@dataclass(frozen=True)
class Projection:
    """Stored layers that share an input, to be run as one with their outputs side by side."""

    layers: Mapping[str, int]  # name: outputs
    inputs: int
    needs_bias: bool = False  # a bias that is stored is used in any case
    exact: bool = False  # never quantized at load
    transposed: bool = False  # a dense weight is stored as [inputs, outputs]
    output_order: torch.Tensor | None = None  # of the first layer: its output for each of ours
    takes_adapters: bool = True
    cut: Cut = UNCUT  # what this rank holds. Outputs are counted across the layers, in our order.

    @property
    def outputs(self) -> int:
        return sum(self.layers.values())

    def cuts(self) -> dict[str, Cut]:
        """Each layer's part of the cut, with its outputs counted as they are stored."""
        cuts, start, order = {}, 0, self.output_order
        for name, outputs in self.layers.items():
            kept = self.cut.outputs
            if kept is not None:
                kept = kept[(start <= kept) & (kept < start + outputs)] - start
            if order is not None:
                kept = order if kept is None else order[kept]
            cuts[name] = replace(self.cut, outputs=kept)
            start, order = start + outputs, None
        return cuts

    def held(self) -> "Projection":
        """As it is once its `cuts` are made."""
        shapes = {
            name: cut.shape(self.layers[name], self.inputs) for name, cut in self.cuts().items()
        }
        layers = {name: outputs for name, (outputs, _) in shapes.items()}
        _, inputs = self.cut.shape(self.outputs, self.inputs)
        return replace(self, layers=layers, inputs=inputs, output_order=None, cut=UNCUT)


class Weights(Protocol):
    @property
    def device(self) -> torch.device: ...

    def has(self, name: str) -> bool: ...

    def shared(self, embedding: str, head: str) -> str | None:
        """For two that the config ties: the tensor that serves as both, unless they differ."""

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In the model's dtype, unless another is given."""

    def table(
        self, name: str, rows: int, width: int, is_head: bool = False, cut: Cut = UNCUT
    ) -> Table:
        """Embeddings, which stay packed if they are stored so. They may serve as the head too."""

    def linear(self, projection: Projection) -> "Linear": ...

    def matrix(self, name: str, outputs: int, inputs: int, cut: Cut = UNCUT) -> torch.Tensor:
        """A linear layer's weight, dense in the model's dtype however it is stored."""

    def own_inputs(self, name: str, outputs: int, inputs: int, shard: Shard) -> torch.Tensor | None:
        """A rank's share of a linear layer's inputs, in whole groups. None is all of them."""

    def experts(
        self, layout: ExpertLayout, router: Router, gating: Gating, shard: Shard
    ) -> Experts:
        """With a rank's share of each expert's inner width."""


class Pending(Protocol):
    """Rows that are not computed yet, so that their kernel can write what a linear layer takes."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __len__(self) -> int: ...

    def halves(self) -> torch.Tensor: ...

    def quantized(self, rounding: Rounding) -> QuantizedRows: ...


@dataclass(frozen=True)
class EightBit:
    """Which layers take 8-bit activations, in the steps where that is faster."""

    kinds: frozenset[Kind] = frozenset()  # FP8 or INT8: weights whose activations are of their kind
    requantizes: bool = False  # other quantized weights are rounded to FP8 for the purpose

    def __str__(self) -> str:
        """Empty if no layer does."""
        if self.requantizes:
            return "FP8 in large steps, as --fp8-activations asks"
        kinds = " and ".join(sorted(kind.value for kind in self.kinds))
        return kinds and f"{kinds} in large steps, as the checkpoint declares. See --weight-only"


@dataclass(frozen=True)
class Segment:
    columns: slice
    weight: Packed | W8A8Matrix | torch.Tensor
    bias: torch.Tensor | None
    requantized: Requantized | None = None

    @property
    def codes(self) -> torch.Tensor:
        return self.weight if isinstance(self.weight, torch.Tensor) else self.weight.codes


class Linear:
    """Usually one gemm. Layers whose formats or groupings differ stay separate segments."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lora: LoraStack | None = None
        self._next: Callable[[], Linear | None] = lambda: None

    @classmethod
    def dense(cls, weight: torch.Tensor, bias: torch.Tensor | None = None) -> "Linear":
        return cls([Segment(slice(0, len(weight)), weight, bias)])

    @classmethod
    def of(cls, matrices: list[Matrix], bias: torch.Tensor, eight_bit: EightBit) -> "Linear":
        """Consumes `matrices`. The result has the device and dtype of `bias`."""
        segments: list[Segment] = []
        start = 0
        while matrices:
            run = [_placed(matrices.pop(0), bias)]
            while matrices:
                matrices[0] = _placed(matrices[0], bias)
                if not _stack_together(run[0], matrices[0]):
                    break
                run.append(matrices.pop(0))
            columns = slice(start, start + sum(matrix.shape[0] for matrix in run))
            start = columns.stop
            own_bias = bias[columns].clone() if bias[columns].any() else None
            is_whole = not segments and not matrices
            weight, requantized = _joined(run, bias, eight_bit if is_whole else EightBit())
            segments.append(Segment(columns, weight, own_bias, requantized))
        return cls(segments)

    def precede(self, other: "Linear") -> None:
        """A hint that the other runs next, so that its first weights can be fetched early."""
        self._next = weakref.ref(other)

    def __call__(self, x: torch.Tensor | Pending, adapters: AdapterTiles | None) -> torch.Tensor:
        if adapters is None or self.lora is None:
            return self._base(x)
        x = x if isinstance(x, torch.Tensor) else x.halves()
        shrunk = self.lora.shrink(x, adapters)  # meanwhile, the base's gemm fetches its weights
        out = self._base(x)
        self.lora.expand(shrunk, adapters, out)
        return out

    def _base(self, x: torch.Tensor | Pending) -> torch.Tensor:
        first = self.segments[0]
        in_8_bits = first.weight if isinstance(first.weight, W8A8Matrix) else first.requantized
        if in_8_bits and len(x) >= in_8_bits.min_rows:
            rows = _quantized_rows(x, first, in_8_bits.rounding)
            matrix = in_8_bits.matrix() if isinstance(in_8_bits, Requantized) else in_8_bits
            return w8a8_gemm(rows, matrix, first.bias, x.dtype)[: len(x)]

        x = x if isinstance(x, torch.Tensor) else x.halves()
        out = x.new_empty(len(x), self.segments[-1].columns.stop)
        following = self._next()
        ahead = following.segments[0].codes if following else None
        for segment in self.segments:
            target = out if len(self.segments) == 1 else out[:, segment.columns]
            if isinstance(segment.weight, Packed):
                gemm(x, segment.weight, segment.bias, target, ahead)
            elif isinstance(segment.weight, W8A8Matrix):
                w8a16_gemm(x, segment.weight, segment.bias, target, ahead)
            else:
                dense_gemm(x, segment.weight, segment.bias, target, ahead)
        return out

    def rough(self, mode: str) -> "Linear":
        """A quantized copy that is quicker to read, if the weight is dense and on a GPU."""
        segments = list(self.segments)
        for index, segment in enumerate(segments):
            weight = segment.weight
            if isinstance(weight, torch.Tensor) and runtime.gpu_of(weight):
                rough = pack(quantize(weight, MODES[mode], weight.device), weight.dtype)
                segments[index] = replace(segment, weight=rough)
        return Linear(segments)

    def in_float32(self, x: torch.Tensor) -> torch.Tensor:
        """For logits, which rounding to 16 bits would leave with many ties."""
        weight, bias = self.segments[0].weight, self.segments[0].bias
        if len(self.segments) > 1 or isinstance(weight, W8A8Matrix) or not runtime.gpu_of(x):
            return self._base(x).float()
        if isinstance(weight, torch.Tensor) and len(x) > _MAX_OWN_HEAD_ROWS:
            logits = torch.mm(x, weight.T, out_dtype=torch.float32)
            return logits if bias is None else logits.add_(bias)
        logits = x.new_empty(len(x), self.segments[0].columns.stop, dtype=torch.float32)
        if isinstance(weight, Packed):
            gemm(x, weight, bias, logits)
        else:
            dense_gemm(x, weight, bias, logits)
        return logits


@dataclass(frozen=True)
class RowParallel:
    """A linear layer of which each rank has some inputs. The ranks' results are summed."""

    linear: Linear
    shard: Shard

    @classmethod
    def load(
        cls, weights: Weights, projection: Projection, inputs: torch.Tensor | None, shard: Shard
    ) -> "RowParallel":
        cut = Cut(inputs=inputs, has_bias=shard.rank == 0)
        return cls(weights.linear(replace(projection, cut=cut)), shard)

    def __call__(self, x: torch.Tensor | Pending, adapters: AdapterTiles | None) -> torch.Tensor:
        return self.shard.all_reduce(self.linear(x, adapters))


def _placed(matrix: Matrix, like: torch.Tensor) -> Matrix:
    return matrix.to(like) if isinstance(matrix, torch.Tensor) else matrix


def _stack_together(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.stacks_with(second)
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)


def _quantized_rows(
    x: torch.Tensor | Pending, segment: Segment, rounding: Rounding
) -> QuantizedRows:
    weight = segment.weight
    if isinstance(weight, Packed) and weight.order is not None:
        x = gather(x if isinstance(x, torch.Tensor) else x.halves(), weight.order)
    return quantize_rows(x, rounding) if isinstance(x, torch.Tensor) else x.quantized(rounding)


def _joined(
    run: list[Matrix], like: torch.Tensor, eight_bit: EightBit
) -> tuple[Packed | W8A8Matrix | torch.Tensor, Requantized | None]:
    quantized = [matrix for matrix in run if isinstance(matrix, Quantized)]
    if not quantized:
        return torch.cat([matrix for matrix in run if isinstance(matrix, torch.Tensor)]), None
    whole = Quantized.stack(quantized)
    rows = W8A8Matrix.of(whole) if whole.kind in eight_bit.kinds else None
    if rows and can_multiply(like.device, like.dtype, rows.rounding):
        return rows, None
    weight = pack(whole, like.dtype) if runtime.gpu_of(like) else whole.dense().to(like)
    requantizes = eight_bit.requantizes and can_multiply(like.device, like.dtype, Rounding())
    return weight, Requantized.of(whole, weight) if requantizes else None
