from collections import Counter
from typing import Any

from fastapi import APIRouter

from headrace_gateway import limits
from headrace_gateway.api.choices import Choices, token_text
from headrace_gateway.body import JsonRoute
from headrace_gateway.errors import ApiError
from headrace_gateway.generation import Order
from headrace_gateway.reply import Reply, encode
from headrace_gateway.schema.completions import CompletionRequest, each_prompt
from headrace_gateway.schema.replies import MAY_STREAM, TextCompletion
from headrace_queue.jobs import Text, TokenIds
from headrace_queue.messages import Logprob, Tokens

router = APIRouter(route_class=JsonRoute)

_AFFINITY_LENGTH = 512  # characters or tokens


@router.post("/completions", response_model=TextCompletion, responses=MAY_STREAM)
async def create_completion(request: CompletionRequest) -> Reply:
    order = completion_order(request)
    choices = TextChoices(request, order)
    return Reply(order, choices, choices if request.stream else None)


def completion_order(request: CompletionRequest) -> Order:
    prompts = each_prompt(request.prompt)
    if len(prompts) * request.n > limits.PROMPTS:
        message = (
            f"{len(prompts)} prompts times n of {request.n} is over {limits.PROMPTS}. Send fewer "
            "at once."
        )
        raise ApiError(400, message, "prompt")
    return Order(
        request.model,
        [Text(prompt) if isinstance(prompt, str) else TokenIds(prompt) for prompt in prompts],
        request.settings(request.max_tokens, request.logprobs, request.echo),
        field_names={},
        n=request.n,
        head_start_s=request.head_start_s,
        affinities=[encode(request.prompt_cache_key or p[:_AFFINITY_LENGTH]) for p in prompts],
    )


class TextChoices(Choices):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, order: Order) -> None:
        super().__init__(request, order)
        self._characters: Counter[int] = Counter()

    def content(self, index: int, entry: Tokens, streamed: bool) -> dict[str, Any]:
        logprobs = None if entry.logprobs is None else self._logprobs(index, entry.logprobs)
        return {"text": entry.text, "logprobs": logprobs}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> dict[str, Any]:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.token)
        return {
            "tokens": [token_text(x.token) for x in logprobs],
            "token_logprobs": [x.logprob for x in logprobs],
            "top_logprobs": [
                None
                if x.logprob is None
                else {token_text(t): p for t, p in [*x.top, (x.token, x.logprob)]}
                for x in logprobs
            ],
            "text_offset": offsets,
        }
