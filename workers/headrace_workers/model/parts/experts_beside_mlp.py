"""Gemma 4's mixture: experts beside a dense MLP, each between norms of its own."""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.elementwise.norm import Norm
from headrace_workers.model.linear import Weights
from headrace_workers.model.parts.experts import ExpertsSpec, Mixture
from headrace_workers.model.parts.mlp import Mlp, MlpSpec
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed, Residual, Rows
from headrace_workers.model.shard import Shard


@dataclass(frozen=True)
class ExpertsBesideMlpSpec:
    mlp: MlpSpec
    experts: ExpertsSpec
    norm: NormSpec  # its name is not used

    def load(self, weights: Weights, prefix: str, shard: Shard) -> "ExpertsBesideMlp":
        def norm(name: str) -> Norm:
            return self.norm.named(name).load(weights, prefix)

        width, experts_norm = self.norm.size, norm("pre_feedforward_layernorm_2")
        router_scale = weights.tensor(f"{prefix}router.scale", width)
        mixture = self.experts.load(weights, prefix, shard)
        return ExpertsBesideMlp(
            mlp=self.mlp.load(weights, prefix, shard),
            mlp_post_norm=norm("post_feedforward_layernorm_1"),
            router_norm=replace(experts_norm, weight=router_scale * width**-0.5),
            experts_norm=experts_norm,
            experts=mixture,
            experts_post_norm=norm("post_feedforward_layernorm_2"),
        )


@dataclass(frozen=True)
class ExpertsBesideMlp:
    mlp: Mlp
    mlp_post_norm: Norm
    router_norm: Norm
    experts_norm: Norm
    experts: Mixture
    experts_post_norm: Norm

    def __call__(self, x: Normed, rows: Rows) -> torch.Tensor:
        dense = self.mlp(x, rows)
        both = Residual(torch.zeros_like(dense, dtype=torch.float32))
        both.add(dense, self.mlp_post_norm)
        router_input = Normed(rows.residual, self.router_norm)
        experts_input = Normed(rows.residual, self.experts_norm)
        both.add(self.experts(experts_input, rows, router_input), self.experts_post_norm)
        return both.settled()
