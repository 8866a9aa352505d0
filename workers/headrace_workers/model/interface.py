"""What the engine needs of a model, before its weights are read and after."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from headrace_kernels.paged import Batch, Heads
from headrace_workers.model.linear import Weights


class Model(Protocol):
    def forward(
        self, tokens: torch.Tensor, batch: Batch, cache: torch.Tensor, wanted: torch.Tensor | None
    ) -> torch.Tensor:
        """A final hidden state for each row, or each `wanted`. `cache` is [layer, block, ...]."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocab]."""


@dataclass(frozen=True)
class Blueprint:
    runs_on: str  # whose modelling code, in words
    layers: int
    heads: Heads
    width: int
    vocab: int
    context: int
    replayable: bool  # whether a forward pass may be captured as a CUDA graph
    build: Callable[[Weights, int], Model]  # also takes the context that will be served
