"""The token embeddings and the output head, which may be one tensor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace_workers.model.linear import Linear, Projection, Weights

_HEAD = "lm_head"


class Embedding(NamedTuple):
    table: torch.Tensor
    is_head: bool


@dataclass(frozen=True)
class EmbeddingSpec:
    vocab: int
    width: int
    tied: bool
    name: str = "embed_tokens"

    def load(self, weights: Weights, prefix: str) -> Embedding:
        name = f"{prefix}{self.name}.weight"
        shared = weights.shared(name, f"{_HEAD}.weight") if self.tied else None
        return Embedding(weights.tensor(shared or name, self.vocab, self.width), bool(shared))

    def load_head(self, weights: Weights, embedding: Embedding) -> Linear:
        if embedding.is_head:
            return Linear.dense(embedding.table)
        return weights.linear(Projection({_HEAD: self.vocab}, self.width, exact=True))
