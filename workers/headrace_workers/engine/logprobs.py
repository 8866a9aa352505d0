"""Log-probabilities, computed on the device and read later."""

import torch

from headrace_workers.engine.interface import Logprobs
from headrace_workers.engine.transfer import download

_LOWEST = -9999.0  # JSON has no infinity; OpenAI's API uses this too


class PendingLogprobs:
    def __init__(self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: list[int]) -> None:
        """`alternatives` says for each row how many of the likeliest tokens to report."""
        logprobs = logits.log_softmax(-1).nan_to_num_(_LOWEST).clamp_(min=_LOWEST)
        top = logprobs.topk(min(max(alternatives), logits.shape[1]))
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        self._tensors = [download(tensor) for tensor in (chosen, top.indices, top.values)]
        self._alternatives = alternatives

    def read(self) -> list[Logprobs]:
        rows = zip(self._alternatives, *(tensor.tolist() for tensor in self._tensors), strict=True)
        return [
            Logprobs(chosen, list(zip(ids[:count], values[:count], strict=True)))
            for count, chosen, ids, values in rows
        ]
