import struct
from base64 import b64encode

from fastapi import APIRouter

from headrace_gateway.body import JsonRoute
from headrace_gateway.errors import ApiError
from headrace_gateway.generation import Order, Usage
from headrace_gateway.reply import Reply
from headrace_gateway.schema.completions import EmbeddingRequest, each_prompt
from headrace_queue.jobs import Embed, Settings
from headrace_queue.messages import Tokens

router = APIRouter(route_class=JsonRoute)

_INPUTS_A_JOB = 64  # so that several workers can share a large request


@router.post("/embeddings", response_model=dict[str, object])
async def create_embeddings(request: EmbeddingRequest) -> Reply:
    return Reply(embedding_order(request), Vectors(request))


def embedding_order(request: EmbeddingRequest) -> Order:
    inputs = each_prompt(request.input)
    if "" in inputs:
        raise ApiError(400, f"input[{inputs.index('')}] is empty. Leave it out.", "input")
    prompts = [
        Embed(inputs[first : first + _INPUTS_A_JOB], request.dimensions, request.truncate)
        for first in range(0, len(inputs), _INPUTS_A_JOB)
    ]
    return Order(request.model, prompts, Settings(), {}, head_start_s=request.head_start_s)


class Vectors:
    def __init__(self, request: EmbeddingRequest) -> None:
        self._model, self._format = request.model, request.encoding_format

    async def whole(self, choices: list[Tokens], usage: Usage) -> object:
        vectors = (vector for choice in choices for vector in choice.vectors or ())
        return {
            "object": "list",
            "model": self._model,
            "data": [
                {"object": "embedding", "index": i, "embedding": self._shown(v)}
                for i, v in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens},
        }

    def _shown(self, vector: bytes) -> object:
        if self._format == "base64":
            return b64encode(vector).decode()
        return struct.unpack(f"<{len(vector) // 4}f", vector)
