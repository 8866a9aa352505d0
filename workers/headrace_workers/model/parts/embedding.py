"""The token embeddings and the output head, which may be one tensor."""

from dataclasses import dataclass

import torch

from headrace_kernels.gemm.embed import Table, embed
from headrace_workers.model.linear import Linear, Projection, Segment, Weights

_HEAD = "lm_head"


@dataclass(frozen=True)
class EmbeddingSpec:
    vocab: int
    width: int
    tied: bool
    name: str = "embed_tokens"
    scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)

    def load(self, weights: Weights, prefix: str) -> "Embedding":
        name = f"{prefix}{self.name}.weight"
        shared = weights.shared(name, f"{_HEAD}.weight") if self.tied else None
        stored = (shared or name).removesuffix(".weight")
        table = weights.table(stored, self.vocab, self.width, is_head=bool(shared))
        if shared:
            return Embedding(self, table, Linear([Segment(slice(0, self.vocab), table, None)]))
        head = Projection({_HEAD: self.vocab}, self.width, exact=True, takes_adapters=False)
        return Embedding(self, table, weights.linear(head))


@dataclass(frozen=True)
class Embedding:
    spec: EmbeddingSpec
    table: Table
    head: Linear

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """In float32."""
        embeddings = embed(self.table, token_ids)
        return embeddings if self.spec.scale == 1 else embeddings.mul_(self.spec.scale)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits, scale, cap = (
            self.head.in_float32(hidden),
            self.spec.logit_scale,
            self.spec.logit_cap,
        )
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)
