"""A request's progress through the engine."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from headrace_workers.engine.blocks import BLOCK_TOKENS
from headrace_workers.engine.interface import Logprobs, Request


class Sequence:
    """The gap between `wanted` and `computed` is all that the scheduler knows of phases."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", [*request.prompt, *request.generated])
        self.in_flight = 0  # tokens drawn on the device that the host has not yet read
        self.computed = 0  # tokens whose keys and values are in the cache, or on their way
        self.blocks = array("i")
        self.named_blocks = 0
        self.slot = 0  # its row of the sampler's state, while it runs
        self.epoch = 0  # moves on when it stops running, which voids any step in flight
        self.cached_tokens: int | None = None  # at its first admission
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None
        self._names: list[bytes] = []

    @property
    def wanted(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def budget_left(self) -> int:
        """How many more tokens may be drawn, beyond those in flight."""
        return len(self.request.prompt) + self.request.max_tokens - self.wanted

    def block_names(self, first: int, end: int) -> Iterator[bytes]:
        """Chained hashes of full blocks: each stands for every token up to the block's end."""
        for index in range(first, end):
            while (known := len(self._names)) <= index:
                tokens = self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]
                parent = self._names[-1] if known else self.request.cache_salt
                self._names.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
            yield self._names[index]
