"""A model as data: layers made of parts. A family is a function from its config to one of these.

A part's spec gives its sizes and the names of its tensors within a layer, and loads the part.
Given a `Shard`, it loads that rank's share, and the part joins the ranks' results itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from headrace_kernels.batch import Batch
from headrace_workers.cache.specs import CacheSpec
from headrace_workers.checkpoint.inventory import Naming
from headrace_workers.model.interface import DraftHead, LayerCache
from headrace_workers.model.linear import RowParallel, Weights
from headrace_workers.model.parts.embedding import Embedding, EmbeddingSpec
from headrace_workers.model.parts.layer_embeddings import LayerEmbeddingsSpec
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed, Rows
from headrace_workers.model.parts.rope import Rope
from headrace_workers.model.shard import Shard


class Mixer(Protocol):
    """The part of a layer in which rows see earlier tokens."""

    def mix(self, x: Normed, batch: Batch, cache: LayerCache) -> torch.Tensor:
        """Also adds the rows to the cache."""

    @property
    def output(self) -> RowParallel:
        """The projection that follows `mix`, which only rows that need a result must pass."""


class MixerSpec(Protocol):
    def splits(self, size: int) -> bool:
        """Whether so many ranks can share its heads."""

    def cache(self, shard: Shard) -> CacheSpec: ...

    @property
    def description(self) -> str: ...

    @property
    def rope(self) -> Rope | None: ...

    def load(self, weights: Weights, prefix: str, context: int, shard: Shard) -> Mixer: ...


FeedForward = Callable[[Normed, Rows], torch.Tensor]
"""From the normalized residual to its update, which may be in parts: [rows, parts, width]."""


class FeedForwardSpec(Protocol):
    def load(self, weights: Weights, prefix: str, shard: Shard) -> FeedForward: ...


class DraftHeadSpec(Protocol):
    @property
    def mixer(self) -> MixerSpec: ...

    @property
    def telltale(self) -> str:
        """The name of a tensor that shows whether a checkpoint holds the head."""

    def load(
        self, weights: Weights, embedding: Embedding, context: int, shard: Shard
    ) -> DraftHead: ...


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    mixer_norm: NormSpec
    feed_forward_norm: NormSpec | None  # None: the mixer's norm feeds both
    parallel: bool = False  # both read the same residual
    mixer_post_norm: NormSpec | None = None  # these two are for the updates, before they are added
    feed_forward_post_norm: NormSpec | None = None
    update_scale: float = 1.0
    scalar_name: str | None = None  # of a stored factor for the layer's whole output


@dataclass(frozen=True)
class ModelSpec:
    embedding: EmbeddingSpec
    layers: Sequence[LayerSpec]
    final_norm: NormSpec
    context: int
    body: str = "model"  # the prefix of every tensor's name, but for the output head's
    layers_name: str = "layers"
    naming: Naming = field(default_factory=Naming)
    layer_embeddings: LayerEmbeddingsSpec | None = None
    # A sequence of this many tokens or more takes other rotations at all of its positions.
    long_from: int | None = None
    draft_head: DraftHeadSpec | None = None
