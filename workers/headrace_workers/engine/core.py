"""The engine's loop: launch one step, then read the one before."""

from dataclasses import dataclass, field
from typing import Protocol

from headrace_workers.engine.blocks import BlockPool
from headrace_workers.engine.interface import Finish, Limits, Load, Logprobs, Output, Request
from headrace_workers.engine.scheduler import Chunk, Scheduler
from headrace_workers.engine.sequence import Sequence


@dataclass(slots=True)
class Results:
    """What a step made, by sequence."""

    tokens: dict[Sequence, int]  # negative where the logits were not numbers
    logprobs: dict[Sequence, Logprobs] = field(default_factory=dict)
    prompt_logprobs: dict[Sequence, list[Logprobs]] = field(default_factory=dict)


class Step(Protocol):
    def draw(self) -> None:
        """Queue the sampler. A constrained sequence's last token must be known by now."""

    def wait(self) -> Results: ...


class Runner(Protocol):
    def launch(self, plan: list[Chunk]) -> Step:
        """Queue a forward pass."""


class BatchingEngine:
    """An `Engine`. The device always has a step queued while the host reads the last one's."""

    def __init__(self, runner: Runner, limits: Limits, cache_blocks: int) -> None:
        self.limits = limits
        self._runner = runner
        self._scheduler = Scheduler(limits, BlockPool(cache_blocks))
        self._sequences: dict[str, Sequence] = {}
        self._in_flight: tuple[list[Chunk], Step] | None = None
        self.load: Load = self._scheduler.load()

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def add(self, request: Request) -> None:
        self._check(request)
        sequence = self._sequences[request.id] = Sequence(request)
        self._scheduler.add(sequence)

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)

    def step(self) -> list[Output]:
        previous, self._in_flight = self._in_flight, None
        # With only idle work, running ahead would put a second step before the next live request.
        runs_ahead = not (previous and self._scheduler.expects_live_work)
        if plan := runs_ahead and self._scheduler.schedule():
            self._in_flight = plan, self._runner.launch(plan)
        step = self._in_flight[1] if self._in_flight else None

        # A grammar's mask needs the previous token, so it is made while the forward pass runs.
        masked = any(chunk.sequence.request.constraint for chunk in plan or ())
        if step and not masked:
            step.draw()
        outputs = []
        if previous:
            results = previous[1].wait()
            outputs = [output for chunk in previous[0] if (output := self._settle(chunk, results))]
        if step and masked:
            step.draw()
        self.load = self._scheduler.load()
        return outputs

    def _settle(self, chunk: Chunk, results: Results) -> Output | None:
        if chunk.void:
            return None
        sequence, request = chunk.sequence, chunk.sequence.request
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += results.prompt_logprobs.get(sequence, ())
        if not chunk.completes:
            return None

        output = Output(request.id, [], cached_tokens=sequence.cached_tokens or 0)
        output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        finish: Finish | None = "length"
        if chunk.draws and (token := results.tokens[sequence]) < 0:
            finish, output.error = "error", "The model's logits were not finite."
        elif chunk.draws and request.constraint and (error := request.constraint.advance(token)):
            finish, output.error = "error", error
        elif chunk.draws:
            sequence.in_flight -= 1
            sequence.tokens.append(token)
            output.tokens.append(token)
            if request.logprobs is not None:
                output.logprobs = [results.logprobs[sequence]]
            if token in request.end_tokens:
                finish = "stop"
            elif len(sequence.tokens) < len(request.prompt) + request.max_tokens:
                finish = None
        if finish:
            output.finish = finish
            self.cancel(request.id)
        return output

    def _check(self, request: Request) -> None:
        limits, tokens = (
            self.limits,
            (*request.prompt, *request.generated, *request.sampling.logit_bias),
        )
        if request.id in self._sequences:
            raise ValueError(f"request {request.id} is already running")
        if not request.prompt:
            raise ValueError("the prompt is empty")
        if min(tokens) < 0 or max(tokens) >= limits.vocab_size:
            raise ValueError(f"token ids must lie in 0 to {limits.vocab_size - 1}")
        if len(request.generated) > request.max_tokens:
            raise ValueError(
                f"{len(request.generated)} tokens exceed max_tokens {request.max_tokens}"
            )
        if (total := len(request.prompt) + request.max_tokens) > limits.max_total_tokens:
            raise ValueError(f"{total} tokens exceed the limit of {limits.max_total_tokens}")
