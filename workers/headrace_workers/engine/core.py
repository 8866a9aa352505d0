"""The engine's loop: launch one step, then read the one before."""

from headrace_workers.cache.layout import CacheLayout
from headrace_workers.cache.manager import CacheManager
from headrace_workers.engine.interface import Limits, Load, Output, Request
from headrace_workers.engine.plan import Masks, Runner, Step
from headrace_workers.engine.scheduler import Scheduler


class BatchingEngine:
    """An `Engine`. The device always has a step queued while the host reads the last one's."""

    def __init__(self, runner: Runner, limits: Limits, layout: CacheLayout, blocks: int) -> None:
        self.limits = limits
        self._runner = runner
        self._scheduler = Scheduler(limits, CacheManager(layout, blocks, limits.step_rows))
        self._in_flight: Step | None = None
        self.load: Load = self._scheduler.load()

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    def add(self, request: Request) -> None:
        self._check(request)
        self._scheduler.add(request)

    def cancel(self, request_id: str) -> None:
        self._scheduler.remove(request_id)

    def step(self) -> list[Output]:
        scheduler, previous = self._scheduler, self._in_flight
        # With only idle work, running ahead would put a second step before the next live request.
        holds_back = previous and scheduler.expects_live_work
        plan = None if holds_back else scheduler.schedule()
        step = self._in_flight = self._runner.launch(plan) if plan else None

        # A grammar's mask needs the previous token, so it is made while the forward pass runs.
        masked = step is not None and scheduler.needs_masks
        if step and not masked:
            step.draw(Masks())
        outputs = scheduler.settle(previous.wait()) if previous else []
        if step and masked:
            step.draw(scheduler.masks(step.drafts))
        self.load = scheduler.load()
        return outputs

    def _check(self, request: Request) -> None:
        limits = self.limits
        tokens = (*request.prompt, *request.generated, *request.prediction)
        tokens += tuple(request.sampling.logit_bias)
        if request.id in self._scheduler:
            raise ValueError(f"request {request.id} is already running")
        if not request.prompt:
            raise ValueError("the prompt is empty")
        if min(tokens) < 0 or max(tokens) >= limits.vocab_size:
            raise ValueError(f"token ids must lie in 0 to {limits.vocab_size - 1}")
        if len(request.generated) > request.max_tokens:
            raise ValueError(
                f"{len(request.generated)} tokens exceed max_tokens {request.max_tokens}"
            )
        total = len(request.prompt) + request.max_tokens
        if total > limits.max_total_tokens:
            raise ValueError(f"{total} tokens exceed the limit of {limits.max_total_tokens}")
