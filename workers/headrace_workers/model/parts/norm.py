"""RMSNorm and LayerNorm."""

from dataclasses import dataclass, replace

from headrace_kernels.elementwise.norm import Norm
from headrace_workers.model.linear import Weights


@dataclass(frozen=True)
class NormSpec:
    name: str
    size: int
    epsilon: float
    centred: bool = False  # LayerNorm, with a bias
    offset: float = 0.0  # 1 where it scales by 1 + weight

    def named(self, name: str) -> "NormSpec":
        return replace(self, name=name)

    def load(self, weights: Weights, prefix: str) -> Norm:
        weight = weights.tensor(f"{prefix}{self.name}.weight", self.size)
        bias = weights.tensor(f"{prefix}{self.name}.bias", self.size) if self.centred else None
        return Norm(weight, bias, self.epsilon, self.centred, self.offset)
