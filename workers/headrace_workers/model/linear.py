"""Linear layers, dense or packed, and how a model asks for its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.to_fp8 import Fp8Rows, to_fp8
from headrace_kernels.experts.experts import Experts, Gating
from headrace_kernels.experts.route import Router
from headrace_kernels.gemm.embed import Table
from headrace_kernels.gemm.fp8 import Fp8Matrix, can_multiply, fp8_gemm
from headrace_kernels.gemm.gemm import dense_gemm, fp8_rows_gemm, gemm
from headrace_kernels.gemm.packing import Packed, pack
from headrace_kernels.gemm.quantized import Matrix, Quantized
from headrace_workers.checkpoint.experts import ExpertLayout
from headrace_workers.checkpoint.quantize import MODES, quantize


@dataclass(frozen=True)
class Projection:
    """Stored layers that share an input, to be run as one with their outputs side by side."""

    layers: Mapping[str, int]  # name: outputs
    inputs: int
    needs_bias: bool = False  # a bias that is stored is used in any case
    exact: bool = False  # never quantized at load
    transposed: bool = False  # a dense weight is stored as [inputs, outputs]
    output_order: torch.Tensor | None = None  # of the first layer: its output for each of ours

    @property
    def outputs(self) -> int:
        return sum(self.layers.values())


class Weights(Protocol):
    @property
    def device(self) -> torch.device: ...

    def has(self, name: str) -> bool: ...

    def shared(self, embedding: str, head: str) -> str | None:
        """For two that the config ties: the tensor that serves as both, unless they differ."""

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In the model's dtype, unless another is given."""

    def table(self, name: str, rows: int, width: int, is_head: bool = False) -> Table:
        """Embeddings, which stay packed if they are stored so. They may serve as the head too."""

    def linear(self, projection: Projection) -> "Linear": ...

    def matrix(self, name: str, outputs: int, inputs: int) -> torch.Tensor:
        """A linear layer's weight, dense in the model's dtype however it is stored."""

    def experts(self, layout: ExpertLayout, router: Router, gating: Gating) -> Experts: ...


class Pending(Protocol):
    """Rows that are not computed yet, so that their kernel can write what a linear layer takes."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __len__(self) -> int: ...

    def halves(self) -> torch.Tensor: ...

    def in_fp8(self, block: int) -> Fp8Rows: ...


@dataclass(frozen=True)
class Segment:
    columns: slice
    weight: Packed | Fp8Matrix | torch.Tensor
    bias: torch.Tensor | None


class Linear:
    """Usually one gemm. Layers whose formats or groupings differ stay separate segments."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments

    @classmethod
    def dense(cls, weight: torch.Tensor, bias: torch.Tensor | None = None) -> "Linear":
        return cls([Segment(slice(0, len(weight)), weight, bias)])

    @classmethod
    def of(
        cls,
        matrices: list[Matrix],
        bias: torch.Tensor,
        projection: Projection,
        fp8_activations: bool,
    ) -> "Linear":
        """Consumes `matrices`. The result has the device and dtype of `bias`."""
        if projection.output_order is not None:
            order = projection.output_order.to(bias.device)
            matrices[0] = _placed(matrices[0], bias)[order]
            bias = torch.cat([bias[order], bias[len(order) :]])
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
            weight = _joined(run, bias, fp8_activations and is_whole)
            segments.append(Segment(columns, weight, own_bias))
        return cls(segments)

    def __call__(self, x: torch.Tensor | Pending) -> torch.Tensor:
        weight, bias = self.segments[0].weight, self.segments[0].bias
        if isinstance(weight, Fp8Matrix) and len(x) >= weight.min_fp8_rows:
            block = weight.block
            rows = to_fp8(x, block) if isinstance(x, torch.Tensor) else x.in_fp8(block)
            return fp8_gemm(rows, weight, bias, x.dtype)[: len(x)]

        x = x if isinstance(x, torch.Tensor) else x.halves()
        out = x.new_empty(len(x), self.segments[-1].columns.stop)
        for segment in self.segments:
            target = out if len(self.segments) == 1 else out[:, segment.columns]
            if isinstance(segment.weight, Packed):
                gemm(x, segment.weight, segment.bias, target)
            elif isinstance(segment.weight, Fp8Matrix):
                fp8_rows_gemm(x, segment.weight, segment.bias, target)
            else:
                dense_gemm(x, segment.weight, segment.bias, target)
        return out

    def in_four_bits(self) -> "Linear":
        """A rough copy that is quicker to read, if the weight is dense and on a GPU."""
        segments = list(self.segments)
        for index, segment in enumerate(segments):
            weight = segment.weight
            if isinstance(weight, torch.Tensor) and runtime.gpu_of(weight):
                rough = pack(quantize(weight, MODES["int4"], weight.device), weight.dtype)
                segments[index] = replace(segment, weight=rough)
        return Linear(segments)

    def in_float32(self, x: torch.Tensor) -> torch.Tensor:
        """For logits, which rounding to 16 bits would leave with many ties."""
        weight, bias = self.segments[0].weight, self.segments[0].bias
        if x.is_cuda and len(self.segments) == 1 and isinstance(weight, torch.Tensor):
            logits = torch.mm(x, weight.T, out_dtype=torch.float32)
            return logits if bias is None else logits.add_(bias)
        if len(self.segments) == 1 and isinstance(weight, Packed):
            logits = x.new_empty(len(x), weight.outputs, dtype=torch.float32)
            gemm(x, weight, bias, logits)
            return logits
        return self(x).float()


def _placed(matrix: Matrix, like: torch.Tensor) -> Matrix:
    return matrix.to(like) if isinstance(matrix, torch.Tensor) else matrix


def _stack_together(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.stacks_with(second)
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)


def _joined(
    run: list[Matrix], like: torch.Tensor, fp8_activations: bool
) -> Packed | Fp8Matrix | torch.Tensor:
    quantized = [matrix for matrix in run if isinstance(matrix, Quantized)]
    if not quantized:
        return torch.cat([matrix for matrix in run if isinstance(matrix, torch.Tensor)])
    whole = Quantized.stack(quantized)
    rows = Fp8Matrix.of(whole) if fp8_activations else None
    if rows and can_multiply(like.device, like.dtype, rows.block):
        return rows
    return pack(whole, like.dtype) if runtime.gpu_of(like) else whole.dense().to(like)
