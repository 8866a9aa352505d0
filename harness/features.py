"""Log-probabilities and grammars for an engine whose model has no logits."""

import random
from dataclasses import replace

from headrace_workers.engine.interface import Engine, Logprobs, Output, Request

_VOCAB = 512


class WithFeatures:
    """The log-probabilities are made up. Under a grammar, real masks are computed on the engine's
    thread, and each token is replaced by one that its mask allows."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests: dict[str, Request] = {}
        self._unscored: set[str] = set()
        self._chance = random.Random(0)

    def __getattr__(self, name: str) -> object:
        return getattr(self._engine, name)

    def add(self, request: Request) -> None:
        if request.logprobs is not None or request.constraint:
            self._requests[request.id] = request
        if request.score_prompt:
            self._unscored.add(request.id)
        self._engine.add(replace(request, logprobs=None, score_prompt=False, constraint=None))

    def cancel(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._unscored.discard(request_id)
        self._engine.cancel(request_id)

    def step(self) -> list[Output]:
        outputs = self._engine.step()
        ours = [(o, self._requests[o.id]) for o in outputs if o.id in self._requests]
        self._constrain([pair for pair in ours if pair[1].constraint and pair[0].tokens])
        for output, request in ours:
            if request.logprobs is not None:
                scores = made_up_logprobs(request.logprobs)
                output.logprobs = [scores] * len(output.tokens)
                if request.id in self._unscored:
                    self._unscored.remove(request.id)
                    output.prompt_logprobs = [scores] * (len(request.prompt) - 1)
            if output.finish:
                self.cancel(output.id)
        return outputs

    def _constrain(self, pairs: list[tuple[Output, Request]]) -> None:
        if not pairs:
            return
        constraints = [request.constraint for _, request in pairs]
        masks = constraints[0].masks(constraints, [[]] * len(pairs)).tobytes()
        width = len(masks) // len(pairs)
        for row, (output, request) in enumerate(pairs):
            mask = int.from_bytes(masks[row * width : (row + 1) * width], "little")
            token = self._chance.choice([t for t in range(_VOCAB) if mask >> t & 1] or [0])
            output.tokens, output.error = [token], request.constraint.advance(token)
            if output.error or token in request.end_tokens:
                output.finish = "error" if output.error else "stop"


def made_up_logprobs(alternatives: int) -> Logprobs:
    return Logprobs(-0.5, [(100 + rank, -1.0 - rank) for rank in range(alternatives)])
