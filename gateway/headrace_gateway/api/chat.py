from collections import defaultdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from msgspec import Raw

from headrace_gateway.api.choices import Choices, token_text
from headrace_gateway.body import json_body, read_body, validated
from headrace_gateway.generation import Order, Usage, affinity_of
from headrace_gateway.images import read_images
from headrace_gateway.reply import Plan, Reply, encode
from headrace_gateway.schema.chat import AllowedChoice, ChatRequest, NamedTool
from headrace_gateway.schema.replies import MAY_STREAM, ChatCompletion
from headrace_queue.jobs import Chat, ChatWithImages
from headrace_queue.messages import CallDelta, Logprob, Tokens

router = APIRouter()

_VERBOSITIES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses=MAY_STREAM,
    openapi_extra=json_body(ChatRequest),
)
async def create_chat_completion(request: Request) -> Reply:
    return Reply(await read_body(request, plan_chat))


def plan_chat(body: bytes) -> Plan:
    request = validated(ChatRequest, body)
    order = chat_order(request)
    choices = ChatChoices(request, order)
    return Plan(order, choices, choices if request.stream else None)


def chat_order(request: ChatRequest, field_names: dict[str, str] | None = None) -> Order:
    messages = template_messages(request)
    limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    # Every turn of a conversation begins with the same messages, so they find the same worker.
    first_user = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    names = field_names or {"prompt": "messages", "max_tokens": limit}
    return Order(
        request.model,
        [chat_prompt(request, messages, names["prompt"])],
        request.settings(
            getattr(request, limit), request.top_logprobs if request.logprobs else None
        ),
        names | {"schema": request.guide_field} if request.guides else names,
        n=request.n,
        head_start_s=request.head_start_s,
        affinities=[affinity_of(request.prompt_cache_key or messages[: first_user + 1])],
        cache_salt=request.cache_salt,
    )


def template_messages(request: ChatRequest) -> list[dict[str, Any]]:
    messages = [message.for_template() for message in request.messages]
    manner = _VERBOSITIES.get(request.verbosity)
    if manner and messages[0]["role"] == "system":
        messages[0]["content"] += f"\n\n{manner}"
    elif manner:
        messages.insert(0, {"role": "system", "content": manner})
    return messages


def chat_prompt(
    request: ChatRequest, messages: list[dict[str, Any]], field: str = "messages"
) -> Chat:
    choice, form = request.tool_choice, request.response_format
    images = [image for message in request.messages for image in message.images]
    kind = partial(ChatWithImages, images=read_images(images, field)) if images else Chat
    prompt = kind(
        messages_json=encode(messages),
        template_values_json=encode(request.chat_template_kwargs),
        tools_json=encode([tool.model_dump(exclude_defaults=True) for tool in request.tools]),
        parallel_calls=request.parallel_tool_calls,
        schema_json=None if form.constraint is None else encode(form.constraint),
        strict_schema=form.strict,
        reasoning_effort=request.reasoning_effort,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=request.add_special_tokens,
        prediction=request.prediction.text if request.prediction else "",
    )
    if isinstance(choice, NamedTool):
        prompt.tool_choice, prompt.forced_tool = "required", choice.function.name
        prompt.parallel_calls = False
    elif isinstance(choice, AllowedChoice):
        prompt.tool_choice, prompt.allowed_tools = choice.allowed_tools.mode, request.chosen_tools
    else:
        prompt.tool_choice = choice
    return prompt


class ChatChoices(Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, request: ChatRequest, order: Order) -> None:
        super().__init__(request, order)
        self._count, self._with_reasoning = request.n, request.include_reasoning

    def opening(self, usage: Usage) -> bytes:
        super().opening(usage)
        first = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return b"".join(self.event({"index": index, **first}) for index in range(self._count))

    def position(self, index: int, logprob: Logprob) -> Raw:
        return logprob_json(logprob)

    def content(self, entry: Tokens, positions: list[Raw], streamed: bool) -> dict[str, Any]:
        message: dict[str, Any]
        if streamed:
            message = {"content": entry.text} if entry.text else {}
        else:
            text = None if entry.calls and not entry.text else entry.text
            message = {"role": "assistant", "content": text, "refusal": None}
        if entry.reasoning and self._with_reasoning:
            message["reasoning"] = message["reasoning_content"] = entry.reasoning
        if entry.calls:
            message["tool_calls"] = (
                list(map(_call_delta, entry.calls)) if streamed else _whole_calls(entry.calls)
            )
        logprobs = None if entry.logprobs is None else {"content": positions, "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def logprob_json(position: Logprob) -> Raw:
    def one(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

    top = [one(*pair) for pair in position.top]
    return Raw(encode(one(position.token, position.logprob) | {"top_logprobs": top}))


def _call_delta(call: CallDelta) -> dict[str, Any]:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _whole_calls(deltas: list[CallDelta]) -> list[dict[str, Any]]:
    arguments: dict[int, list[str]] = defaultdict(list)
    for delta in deltas:
        arguments[delta.index].append(delta.arguments)
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": "".join(arguments[call.index])},
        }
        for call in deltas
        if call.id
    ]
