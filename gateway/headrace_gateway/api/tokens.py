"""Text to token ids and back, as in vLLM. A worker does it, since a gateway has no tokenizer."""

from dataclasses import replace

from fastapi import APIRouter, Request

from headrace_gateway.api.chat import chat_prompt, template_messages
from headrace_gateway.body import json_body, parse_json, read_body, validated
from headrace_gateway.errors import ApiError
from headrace_gateway.generation import Order, Usage
from headrace_gateway.reply import Plan, Reply
from headrace_gateway.schema.chat import translated
from headrace_gateway.schema.completions import DetokenizeRequest, TokenizeRequest
from headrace_gateway.state import Gateway, caller_of
from headrace_queue.jobs import Detokenize, Settings, Text, Tokenize
from headrace_queue.messages import Extras, Tokens

router = APIRouter()


@router.post(
    "/tokenize", response_model=dict[str, object], openapi_extra=json_body(TokenizeRequest)
)
async def tokenize(request: Request) -> Reply:
    return _reply(await read_body(request, _plan_tokenize), request)


@router.post(
    "/detokenize", response_model=dict[str, object], openapi_extra=json_body(DetokenizeRequest)
)
async def detokenize(request: Request) -> Reply:
    return _reply(await read_body(request, _plan_detokenize), request)


def _reply(plan: Plan, request: Request) -> Reply:
    if plan.order.model:
        return Reply(plan)
    usable = Gateway.of(request).models_for(caller_of(request))
    # An adapter has its base's tokenizer, so the two leave no doubt.
    served = {model.name for model in usable.values() if model.base not in usable}
    if len(served) != 1:
        message = f"model is required, since this key may use {len(served)} of the served models."
        raise ApiError(400, message, "model", "missing_required_parameter")
    return Reply(replace(plan, order=replace(plan.order, model=served.pop())))


def _plan_tokenize(body: bytes) -> Plan:
    request = validated(TokenizeRequest, body)
    if (request.prompt is None) == (request.messages is None):
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    if request.prompt is not None:
        field, job = "prompt", Tokenize(Text(request.prompt, request.add_special_tokens))
    else:
        chat = translated(parse_json(body) | {"model": request.model}, "messages")
        field, job = "messages", Tokenize(chat_prompt(chat, template_messages(chat)))
    return Plan(Order(request.model, [job], Settings(), {"prompt": field}), _Ids())


def _plan_detokenize(body: bytes) -> Plan:
    request = validated(DetokenizeRequest, body)
    return Plan(Order(request.model, [Detokenize(request.tokens)], Settings(), {}), _Text())


class _Ids:
    async def whole(self, choices: list[Tokens], usage: Usage) -> object:
        found = choices[0].extras or Extras()
        return {
            "count": found.prompt_length,
            "max_model_len": found.context_length,
            "tokens": found.prompt_ids,
        }


class _Text:
    async def whole(self, choices: list[Tokens], usage: Usage) -> object:
        return {"prompt": choices[0].text}
