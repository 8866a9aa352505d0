"""What a gateway asks of a worker."""

from typing import Literal

from msgspec import Struct


class Chat(Struct, tag=True, omit_defaults=True):
    """Users' free-form values travel as JSON, which unlike MessagePack holds any integer."""

    messages_json: bytes
    template_values_json: bytes = b"{}"
    tools_json: bytes = b"[]"
    tool_choice: Literal["none", "auto", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    schema_json: bytes | None = None  # the answer must fit this JSON schema
    reasoning_effort: str | None = None


class Text(Struct, tag=True):
    text: str


class TokenIds(Struct, tag=True):
    ids: list[int]


class Embed(Struct, tag=True):
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False


Prompt = Chat | Text | TokenIds | Embed


class Settings(Struct, omit_defaults=True):
    max_tokens: int | None = None  # None: as many as fit
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    stop: list[str] = []
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report
    echo: bool = False


class Job(Struct, omit_defaults=True):
    """One choice of one prompt. What it outputs is a function of these fields and its token ids."""

    id: str
    prompt: Prompt
    settings: Settings
    created: int  # Unix time, for dates in templates
    choice: int = 0
    idle: bool = False  # a batch line: it runs in capacity that live jobs leave
    field_names: dict[str, str] = {}  # the client's name for a field, for use in errors
    tenant: str = ""  # the name of its API key; "" is the default key
    weight: float = 1.0  # the tenant's share of a busy worker
    cache_salt: bytes = b""  # only jobs with equal salts share cached prefixes

    # The gateway's end of the queue fills these in for each attempt.
    gateway: str = ""
    receipts: bool = False  # its gateway sends receipts for bulk; the first release's do not
    attempt: int = 0
    delivered: list[int] = []
    alone: bool = False  # it may be what killed its last workers
