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
    strict_schema: bool = True  # refuse the schema unless all of it can be enforced
    allowed_tools: list[str] | None = None  # the model is shown every tool, and may call these
    thinking: bool | None = None  # if set, this and the effort apply only where a template has them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    prediction: str = ""  # what the answer is likely to be


class Image(Struct, omit_defaults=True):
    """The file as its client sent it. Only a worker's sandbox decodes it."""

    data: bytes = b""
    url: str = ""  # where the gateway fetches `data` from, before it queues the job
    low_detail: bool = False


class ChatWithImages(Chat):
    """Its messages have a part {"type": "image"} for each image, in order.

    It has a tag of its own, so that a worker which knows of no images cannot answer without them.
    """

    images: list[Image] = []


class Text(Struct, tag=True, omit_defaults=True):
    text: str
    add_special_tokens: bool = True


class TokenIds(Struct, tag=True):
    ids: list[int]


class Embed(Struct, tag=True):
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False
    max_tokens: int | None = None  # what to truncate to, if less than the model takes


class Rerank(Struct, tag=True):
    query: str
    documents: list[str]
    truncate: bool = False
    max_tokens: int | None = None


class Tokenize(Struct, tag=True):
    prompt: Chat | ChatWithImages | Text
    count_only: bool = False


class Detokenize(Struct, tag=True):
    ids: list[int]


Prompt = Chat | ChatWithImages | Text | TokenIds | Embed | Rerank | Tokenize | Detokenize
GuideKind = Literal["json", "regex", "choice", "grammar"]


def images_of(prompt: Prompt) -> list[Image]:
    inner = prompt.prompt if isinstance(prompt, Tokenize) else prompt
    return inner.images if isinstance(inner, ChatWithImages) else []


class Guide(Struct, frozen=True):
    """What an answer must match. A schema and a list of choices are given as JSON."""

    kind: GuideKind
    text: str
    strict: bool = False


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
    unset: list[str] = []  # the sampling fields that the request left out
    shrink_to_fit: bool = False  # lower max_tokens to what the context leaves, instead of refusing
    guide: Guide | None = None
    min_tokens: int = 0
    thinking_budget: int | None = None
    stop_token_ids: list[int] = []
    allowed_token_ids: list[int] = []
    bad_words: list[str] = []
    include_stop: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None  # how many alternatives to report
    truncate_prompt: int | None = None  # the tokens to keep; -1 keeps as many as fit
    truncation_side: Literal["left", "right"] = "left"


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
    traceparent: str = ""  # W3C's name for the span of its request, if that is being traced

    # The gateway's end of the queue fills these in for each attempt.
    gateway: str = ""
    receipts: bool = False  # its gateway sends receipts for bulk; the first release's do not
    attempt: int = 0
    delivered: list[int] = []
    alone: bool = False  # it may be what killed its last workers
