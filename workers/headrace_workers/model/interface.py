"""What the engine needs of a model, before its weights are read and after."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from headrace_kernels.attention.paged import Heads
from headrace_kernels.batch import Batch
from headrace_kernels.recurrent.state import StateCache
from headrace_workers.cache.layout import Place
from headrace_workers.cache.specs import CacheSpec
from headrace_workers.checkpoint.inventory import Naming
from headrace_workers.images.interface import Pixels
from headrace_workers.model.linear import Weights
from headrace_workers.model.shard import WHOLE, Shard


class ImageRows(NamedTuple):
    rows: torch.Tensor  # int64
    embeddings: torch.Tensor  # one for each, in place of its token's


@dataclass(frozen=True)
class StepInputs:
    token_ids: torch.Tensor  # [rows]
    batches: Sequence[Batch]  # one for each block table of the cache's layout
    wanted_rows: torch.Tensor | None = None  # those that need a result, if not all do
    images: ImageRows | None = None

    def embedded(self, embed: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        embeddings = embed(self.token_ids)
        if self.images:
            embeddings[self.images.rows] = self.images.embeddings.to(embeddings.dtype)
        return embeddings


@dataclass(frozen=True)
class LayerCache:
    """One layer's share of the pool, which is [planes, blocks, values in a slice]."""

    pool: torch.Tensor
    place: Place

    def batch(self, inputs: StepInputs) -> Batch:
        return inputs.batches[self.place.table]

    def paged(self, heads: Heads) -> torch.Tensor:
        """[blocks, *heads.block_shape]"""
        first, values = self.place.offset // self.pool.itemsize, math.prod(heads.block_shape)
        own = self.pool[self.place.plane, :, first : first + values]
        return own.view(-1, *heads.block_shape)

    def states(self) -> StateCache:
        return StateCache(self.pool.view(torch.float32), self.place.offset // 4)


class DraftHead(Protocol):
    """Each row is a token, and `before` is the hidden state at the position before it."""

    @property
    def width(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def store(self, before: torch.Tensor, inputs: StepInputs, cache: LayerCache) -> None:
        """Only adds the rows to its cache."""

    def forward(self, before: torch.Tensor, inputs: StepInputs, cache: LayerCache) -> torch.Tensor:
        """For decodes. The result stands in for the model's own hidden state."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class Model(Protocol):
    @property
    def draft_head(self) -> DraftHead | None: ...

    def forward(self, inputs: StepInputs, caches: Sequence[LayerCache]) -> torch.Tensor:
        """The final hidden state of each wanted row."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocab]."""


class VisionTower(Protocol):
    @property
    def max_tokens(self) -> int:
        """Of one image."""

    def embed(self, pixels: Pixels) -> torch.Tensor:
        """[tokens, the language model's width]"""


@dataclass(frozen=True)
class Blueprint:
    runs_on: str  # whose modelling code, in words
    mixers: Sequence[str]  # each layer's, in words
    caches: Sequence[CacheSpec]  # each layer's
    width: int
    vocab: int
    context: int
    replayable: bool  # whether a forward pass may be captured as a CUDA graph
    naming: Naming
    build: Callable[[Weights, int], Model]  # also takes the context that will be served
    shard: Shard = WHOLE  # the caches, and the model that is built, are this rank's
    long_from: int | None = None  # as in `ModelSpec`
    position_bytes: int = 0  # of RoPE's tables, for each token of the context
    has_image_axes: bool = False  # RoPE follows an image's rows and columns
    sees_whole_images: bool = False  # in some layers, an image's tokens see its later ones
    draft_head: str | None = None  # the name of one of its tensors. Its cache is the last.
    with_draft_head: "Blueprint | None" = None  # for checkpoints that hold one
