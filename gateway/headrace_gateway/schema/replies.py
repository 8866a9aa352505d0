"""Replies, for the API's description alone: routes encode plain dicts, which is much faster.

A test holds real replies to these. Fields that are OpenAI's and need no comment may be left out.
"""

from typing import Any, Literal

from pydantic import BaseModel

Finish = Literal["stop", "length", "tool_calls"]


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


class AnthropicError(BaseModel):
    type: str
    message: str


class AnthropicErrorReply(BaseModel):
    type: Literal["error"]
    error: AnthropicError


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class _Choice(BaseModel):
    index: int
    finish_reason: Finish
    logprobs: dict[str, Any] | None
    token_ids: list[int] | None = None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class TextChoice(_Choice):
    text: str


class _Completion(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: TokenUsage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    parent: str | None  # of a LoRA adapter, its base


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class UsageRow(BaseModel):
    day: str
    key: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class UsageList(BaseModel):
    data: list[UsageRow]


class ActiveBatch(BaseModel):
    id: str
    key: str
    status: Literal["validating", "in_progress", "cancelling", "finalizing"]
    endpoint: str
    created_at: int
    total: int
    completed: int
    failed: int


class BatchList(BaseModel):
    data: list[ActiveBatch]


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply},
    "5XX": {"model": ErrorReply},
}
ANTHROPIC_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": AnthropicErrorReply} for status in ERRORS
}
MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
