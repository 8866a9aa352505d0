"""The MLP, gated or not."""

from dataclasses import dataclass

import torch

from headrace_kernels.elementwise.activation import Activation, activate
from headrace_workers.model.linear import Linear, Projection, Weights


@dataclass(frozen=True)
class MlpSpec:
    width: int
    inner_width: int
    activation: Activation
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two make it gated
    down_name: str = "mlp.down_proj"

    def load(self, weights: Weights, prefix: str) -> "Mlp":
        ups = {prefix + name: self.inner_width for name in self.up_names}
        down = {prefix + self.down_name: self.width}
        scales = f"{prefix}mlp.act.scales"
        return Mlp(
            self,
            up=weights.linear(Projection(ups, self.width, self.bias)),
            divisor=weights.tensor(scales, self.inner_width) if weights.has(scales) else None,
            down=weights.linear(Projection(down, self.inner_width, self.bias)),
        )


@dataclass(frozen=True)
class Mlp:
    spec: MlpSpec
    up: Linear
    divisor: torch.Tensor | None  # AWQ moves scales here from the next layer's weights
    down: Linear

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = activate(self.up(x), self.spec.activation, gated=len(self.spec.up_names) == 2)
        return self.down(x if self.divisor is None else x / self.divisor)
