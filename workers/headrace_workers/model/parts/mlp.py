"""The MLP, gated or not."""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.elementwise.activation import Activation, activate
from headrace_kernels.elementwise.quantize_rows import QuantizedRows, Rounding, quantize_rows
from headrace_workers.checkpoint.cut import Cut
from headrace_workers.model.linear import Linear, Projection, RowParallel, Weights
from headrace_workers.model.parts.residual import Normed, Rows
from headrace_workers.model.shard import Shard


@dataclass(frozen=True)
class MlpSpec:
    width: int
    inner_width: int
    activation: Activation
    bias: bool = False
    gated: bool = True
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one that holds both
    down_name: str = "mlp.down_proj"

    def under(self, name: str) -> "MlpSpec":
        ups = f"{name}.gate_proj", f"{name}.up_proj"
        return replace(self, up_names=ups, down_name=f"{name}.down_proj")

    def load(self, weights: Weights, prefix: str, shard: Shard) -> "Mlp":
        outputs = self.inner_width * (1 + self.gated) // len(self.up_names)
        ups = {prefix + name: outputs for name in self.up_names}
        down = Projection({prefix + self.down_name: self.width}, self.inner_width, self.bias)
        inner = weights.own_inputs(prefix + self.down_name, self.width, self.inner_width, shard)
        cut = Cut(inner)
        if self.gated and inner is not None:
            cut = Cut(torch.cat([inner, self.inner_width + inner]))
        scales, divisor = f"{prefix}mlp.act.scales", None
        if weights.has(scales):
            divisor = Cut(inner).rows(weights.tensor(scales, self.inner_width))
        return Mlp(
            self,
            up=weights.linear(Projection(ups, self.width, self.bias, cut=cut)),
            divisor=divisor,
            down=RowParallel.load(weights, down, inner, shard),
        )


@dataclass(frozen=True)
class Mlp:
    spec: MlpSpec
    up: Linear
    divisor: torch.Tensor | None  # AWQ moves scales here from the next layer's weights
    down: RowParallel

    def __call__(self, x: Normed, rows: Rows) -> torch.Tensor:
        inner = _Activated(self.up(x, rows.adapters), self.spec)
        divided = inner if self.divisor is None else inner.halves() / self.divisor
        return self.down(divided, rows.adapters)


@dataclass(frozen=True)
class _Activated:
    """A `Pending`."""

    x: torch.Tensor
    spec: MlpSpec

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    def __len__(self) -> int:
        return len(self.x)

    def halves(self) -> torch.Tensor:
        return activate(self.x, self.spec.activation, self.spec.gated)

    def quantized(self, rounding: Rounding) -> QuantizedRows:
        return quantize_rows(self.x, rounding, self.spec.activation, self.spec.gated)
