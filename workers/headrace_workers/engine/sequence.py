"""A request's progress through the engine. Only the scheduler changes it."""

from array import array

from headrace_workers.cache.manager import Allocation
from headrace_workers.cache.prefix import Prefixes
from headrace_workers.engine.interface import Limits, Logprobs, Output, Request
from headrace_workers.engine.lookup import Lookup
from headrace_workers.engine.plan import Results


class Acceptance:
    """How often drafts have been accepted lately."""

    def __init__(self, memory: float) -> None:
        """`memory` is what a step still counts for, one step later."""
        self._memory, self._accepted, self._tried = memory, 0.0, 0.0

    def note(self, accepted: int, missed: bool) -> None:
        self._accepted = self._memory * self._accepted + accepted
        self._tried = self._memory * self._tried + accepted + missed

    def fade(self) -> None:
        """Without this, drafts that have stopped for being poor would never be tried again."""
        self._accepted, self._tried = self._accepted / 2, self._tried / 2

    def chance(self, usual: float, weight: float) -> float:
        """`usual` counts as much as `weight` drafts."""
        return (self._accepted + weight * usual) / (self._tried + weight)


def rotary_offset(request: Request, position: int, limits: Limits) -> int:
    """With longrope, a long sequence's rotations come after the short ones' in RoPE's table."""
    if limits.has_image_axes:
        return sum(image.axes_offset for image in request.images if image.end <= position)
    long_from = limits.long_from or 0
    return long_from if len(request.prompt) + len(request.generated) >= long_from else 0


class Sequence:
    """The gap between `wanted` and `computed` is all that the scheduler knows of phases.

    Both take the drafts in flight to be wrong, and move on once some have proved right.
    """

    def __init__(self, request: Request, limits: Limits) -> None:
        self.request = request
        self.tokens = array("i", [*request.prompt, *request.generated])
        digests = [(image.start, image.pixels.digest) for image in request.images]
        adapter = request.adapter
        self.adapter_slot = adapter.slot if adapter else None
        salt = request.cache_salt + (adapter.cache_salt if adapter else b"")
        self.prefixes = Prefixes(self.tokens, salt, digests)
        self.images_end = request.images[-1].end if request.images else 0
        self.rotary_offset = rotary_offset(request, self.images_end, limits)  # from there on
        self.max_length = len(request.prompt) + request.max_tokens
        self.wanted = len(self.tokens)  # those, and any in flight
        self.computed = 0  # tokens that are in the cache, or on their way
        self.allocation: Allocation | None = None  # while it runs
        self.slot = 0  # while it runs
        self.refused_with_free = -1  # blocks, when it last did not fit
        self.cached_tokens: int | None = None  # at its first admission
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None
        self.drafts_in_flight = 0
        self.head_acceptance = Acceptance(memory=0.95)
        prediction = [array("i", request.prediction)] if request.prediction else []
        self.lookup = Lookup(self.tokens, [*prediction, self.tokens])

    @property
    def in_flight(self) -> int:
        """Tokens drawn on the device that the host has not yet read."""
        return self.wanted - len(self.tokens)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens a later request is likely to start with.

        Chat templates drop old reasoning, so the next turn differs from the assistant's header on.
        A repeat of the same prompt must compute its last token, for the logits.
        """
        return len(self.request.prompt) - max(self.request.header_tokens, 1)

    def accept(self, results: Results) -> Output:
        """Take the results of a chunk that caught up with `wanted`."""
        request = self.request
        output = Output(request.id, [], cached_tokens=self.cached_tokens or 0)
        output.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        for token in results.tokens.get(self.slot, ()):
            output.error = self._objection_to(token)
            if output.error:
                output.finish = "error"
                break
            self.tokens.append(token)
            output.tokens.append(token)
            if token in request.end_tokens:
                output.finish = "stop"
                break
        if request.logprobs is not None and output.tokens:
            output.logprobs = results.logprobs[self.slot][: len(output.tokens)]
        if not output.finish and len(self.tokens) == self.max_length:
            output.finish = "length"
        return output

    def _objection_to(self, token: int) -> str | None:
        if token < 0:
            return "The model's logits were not finite."
        return self.request.constraint.advance(token) if self.request.constraint else None
