"""A mixture of experts: a router, the experts that it chooses among, and perhaps a shared one.

Every rank has the router, and a share of each expert's inner width.
"""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.experts.experts import Experts, Gating
from headrace_kernels.experts.route import Router, Rule
from headrace_kernels.gemm.gemm import dense_gemm
from headrace_workers.checkpoint.experts import ExpertLayout
from headrace_workers.model.linear import Weights
from headrace_workers.model.parts.mlp import Mlp, MlpSpec
from headrace_workers.model.parts.residual import Normed, Rows
from headrace_workers.model.shard import Shard


@dataclass(frozen=True)
class ExpertsSpec:
    width: int
    inner_width: int
    rule: Rule
    gating: Gating
    name: str = "mlp.experts"
    interleaved: bool = False  # as `ExpertLayout` explains
    router_name: str = "mlp.gate"
    router_bias: bool = False
    choice_bias_name: str | None = None  # sways the choice of experts, but not their weights
    expert_scales_name: str | None = None
    shared_width: int = 0  # these two matter if the rule has a shared expert
    shared_name: str = "mlp.shared_expert"

    def load(self, weights: Weights, prefix: str, shard: Shard) -> "Mixture":
        rule = self.rule

        def floats(name: str | None) -> torch.Tensor | None:
            return (
                weights.tensor(prefix + name, rule.experts, dtype=torch.float32) if name else None
            )

        can_join = rule.shared and self.shared_width == self.inner_width
        layout = ExpertLayout(
            prefix + self.name,
            rule.experts,
            self.width,
            self.inner_width,
            self.interleaved,
            prefix + self.shared_name if can_join else None,
        )
        router = Router(rule, floats(self.choice_bias_name), floats(self.expert_scales_name))
        experts = weights.experts(layout, router, self.gating, shard)
        shared = None
        if rule.shared and experts.count == rule.experts:
            mlp = MlpSpec(self.width, self.shared_width, self.gating.function)
            # Its result is summed over the ranks with the others', so it calls no collective.
            shared = mlp.under(self.shared_name).load(weights, prefix, replace(shard, group=None))
        return Mixture(*self._load_router(weights, prefix), experts, shared, shard)

    def _load_router(
        self, weights: Weights, prefix: str
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The shared expert's gate is one more output. Zeros pad them to the gemm's tiles."""
        name, experts = prefix + self.router_name, self.rule.experts
        rows = [weights.matrix(name, experts, self.width)]
        if self.rule.gates_shared:
            rows.append(weights.matrix(f"{prefix}{self.shared_name}_gate", 1, self.width))
        matrix = torch.cat([*rows, rows[0].new_zeros(-sum(map(len, rows)) % 32, self.width)])
        if not self.router_bias:
            return matrix, None
        bias = weights.tensor(f"{name}.bias", experts)
        return matrix, torch.cat([bias, bias.new_zeros(len(matrix) - experts)])


@dataclass(frozen=True)
class Mixture:
    router: torch.Tensor
    router_bias: torch.Tensor | None
    experts: Experts
    shared: Mlp | None  # unless it runs as one of the experts
    shard: Shard

    def __call__(
        self, normed: Normed, rows: Rows, router_input: Normed | None = None
    ) -> torch.Tensor:
        """[rows, parts, width]. The next norm's kernel sums the parts.

        Ranks sum theirs first, which leaves less to send.
        """
        x = normed.halves()
        # In 16 bits, logits that differ would often tie.
        logits = x.new_empty(len(x), len(self.router), dtype=torch.float32)
        dense_gemm(
            x if router_input is None else router_input.halves(),
            self.router,
            self.router_bias,
            logits,
        )
        parts, weights = self.experts(x, logits, rows.positions)
        if self.shared:
            torch.mul(self.shared(normed, rows), weights[:, -1:], out=parts[:, -1])
        return parts if self.shard.is_alone else self.shard.all_reduce(parts.sum(1))
