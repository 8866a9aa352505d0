"""The token embeddings and the output head, which may be one tensor.

Each rank has both for a run of the vocabulary.
"""

from dataclasses import dataclass

import torch

from headrace_kernels.gemm.embed import Table, embed
from headrace_kernels.runtime import ceil_div, round_up
from headrace_workers.checkpoint.cut import Cut
from headrace_workers.model.linear import Linear, Projection, Segment, Weights
from headrace_workers.model.shard import Shard

_HEAD = "lm_head"
_TOKEN_MULTIPLE = 32  # of a rank's run, so that `gemm.cu` can take its head


@dataclass(frozen=True)
class EmbeddingSpec:
    vocab: int
    width: int
    tied: bool
    name: str = "embed_tokens"
    scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)

    def load(self, weights: Weights, prefix: str, shard: Shard) -> "Embedding":
        tokens, cut = range(self.vocab), Cut()
        if shard.size > 1:
            # Logits are gathered in equal runs, so the last token is repeated to fill them.
            count = round_up(ceil_div(self.vocab, shard.size), _TOKEN_MULTIPLE)
            tokens = range(shard.rank * count, (shard.rank + 1) * count)
            cut = Cut(torch.arange(tokens.start, tokens.stop).clamp(max=self.vocab - 1))
        name = f"{prefix}{self.name}.weight"
        shared = weights.shared(name, f"{_HEAD}.weight") if self.tied else None
        stored = (shared or name).removesuffix(".weight")
        table = weights.table(stored, self.vocab, self.width, is_head=bool(shared), cut=cut)
        if shared:
            head = Linear([Segment(slice(0, len(tokens)), table, None)])
        else:
            layers = {_HEAD: self.vocab}
            head = weights.linear(
                Projection(layers, self.width, exact=True, takes_adapters=False, cut=cut)
            )
        return Embedding(self, table, head, tokens, shard)


@dataclass(frozen=True)
class Embedding:
    spec: EmbeddingSpec
    table: Table
    head: Linear
    tokens: range  # those that the two have rows for
    shard: Shard

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """In float32."""
        embeddings = self.shard.all_reduce(self._own_embeddings(token_ids))
        return embeddings if self.spec.scale == 1 else embeddings.mul_(self.spec.scale)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.shard.all_gather(self._own_logits(hidden))
        return logits[:, : self.spec.vocab].contiguous()

    def _own_embeddings(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Zeros for the tokens that other ranks have."""
        if self.shard.size == 1:
            return embed(self.table, token_ids)
        rows = token_ids - self.tokens.start
        own_rows = rows.clamp(0, len(self.tokens) - 1)
        return embed(self.table, own_rows).masked_fill_((rows != own_rows)[:, None], 0)

    def _own_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.head.in_float32(hidden)
        scale, cap = self.spec.logit_scale, self.spec.logit_cap
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)
