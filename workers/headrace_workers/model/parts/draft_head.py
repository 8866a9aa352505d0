"""Qwen3.5's multi-token prediction: one more layer, which guesses the token after the next."""

from dataclasses import dataclass, replace
from typing import cast

import torch

from headrace_kernels.elementwise.norm import Norm
from headrace_workers.model.interface import LayerCache, StepInputs
from headrace_workers.model.linear import Linear, Projection, Weights
from headrace_workers.model.parts.attention import Attention, AttentionSpec
from headrace_workers.model.parts.embedding import Embedding
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed, Residual, Rows
from headrace_workers.model.shard import Shard
from headrace_workers.model.spec import FeedForward, FeedForwardSpec


class _InEightBits:
    """`Weights` whose dense layers take half the time to read, and take no adapters.

    A draft need not be exact.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __getattr__(self, name: str) -> object:
        return getattr(self._weights, name)

    def linear(self, projection: Projection) -> Linear:
        return self._weights.linear(replace(projection, takes_adapters=False)).rough("int8")


@dataclass(frozen=True)
class MtpSpec:
    mixer: AttentionSpec
    feed_forward: FeedForwardSpec
    norm: NormSpec  # its name is not used
    name: str = "mtp"

    @property
    def telltale(self) -> str:
        return f"{self.name}.norm.weight"

    def load(self, weights: Weights, embedding: Embedding, context: int, shard: Shard) -> "Mtp":
        weights = cast(Weights, _InEightBits(weights))
        own, layer, width = f"{self.name}.", f"{self.name}.layers.0.", self.mixer.width
        attention = self.mixer.load(weights, layer, context, shard)
        return Mtp(
            width,
            embedding,
            embedding_norm=self.norm.named("pre_fc_norm_embedding").load(weights, own),
            hidden_norm=self.norm.named("pre_fc_norm_hidden").load(weights, own),
            join=weights.linear(Projection({own + "fc": width}, 2 * width)),
            attention_norm=self.norm.named("input_layernorm").load(weights, layer),
            attention=replace(attention, scoring=replace(attention.scoring, earliest=1)),
            feed_forward_norm=self.norm.named("post_attention_layernorm").load(weights, layer),
            feed_forward=self.feed_forward.load(weights, layer, shard),
            final_norm=self.norm.named("norm").load(weights, own),
            output=replace(embedding, head=embedding.head.rough("int4")),
        )


@dataclass(frozen=True)
class Mtp:
    """A `DraftHead`. It was trained with each row at the position of its hidden state. Here a row
    is at its token's, one later, so that a cached block depends on no token after it. RoPE sees
    only distances, and attention leaves out position 0, which has no state before it."""

    width: int
    embedding: Embedding
    embedding_norm: Norm
    hidden_norm: Norm
    join: Linear
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward
    final_norm: Norm
    output: Embedding  # reading the model's own head would take most of a draft's time

    @property
    def dtype(self) -> torch.dtype:
        return self.final_norm.weight.dtype

    def store(self, before: torch.Tensor, inputs: StepInputs, cache: LayerCache) -> None:
        x = Normed(self._joined(before, inputs), self.attention_norm)
        self.attention.store(x, cache.batch(inputs), cache)

    def forward(self, before: torch.Tensor, inputs: StepInputs, cache: LayerCache) -> torch.Tensor:
        residual, batch = self._joined(before, inputs), cache.batch(inputs)
        mixed = self.attention.mix(Normed(residual, self.attention_norm), batch, cache)
        residual.add(self.attention.output(mixed, None))
        x = Normed(residual, self.feed_forward_norm)
        residual.add(self.feed_forward(x, Rows(residual, batch.positions, None)))
        return residual.normed(self.final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.output.logits(hidden)

    def _joined(self, before: torch.Tensor, inputs: StepInputs) -> Residual:
        tokens = Residual(inputs.embedded(self.embedding.embed)).normed(self.embedding_norm)
        both = torch.cat([tokens, Residual(before).normed(self.hidden_norm)], 1)
        return Residual(self.join(both, None))
