"""What several requests share."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace_gateway import limits
from headrace_gateway.errors import unsupported
from headrace_queue.jobs import Settings


def _at_most(most: int) -> BeforeValidator:
    """pydantic checks a dict's length only after it has listed the faults of every item."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and len(given) > most:
            raise ValueError(f"it should have at most {most} items, not {len(given)}")
        return given

    return BeforeValidator(check)


Label = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
    _at_most(16),
]
LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=limits.LOGIT_BIASES),
    _at_most(limits.LOGIT_BIASES),
]

# How much earlier than its arrival a job is ranked. So a low priority ages in, and never starves.
_HEAD_STARTS_S = {"priority": 30.0, "fast": 30.0, "flex": -30.0}


class Shape(BaseModel):
    """A null is the same as an absent field, and unknown fields are ignored, for newer clients.

    Those in `refused` would change the answer, so they may have only the values listed there.
    """

    model_config = ConfigDict(strict=True)
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        for key in cls.refused.keys() & given.keys():
            if given[key] not in cls.refused[key]:
                raise unsupported(key)
        return given


class StreamOptions(Shape):
    include_usage: bool = False


class ModelRequest(Shape):
    model: Label
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] = "auto"

    @property
    def head_start_s(self) -> float:
        return _HEAD_STARTS_S.get(self.service_tier, 0.0)


class Sampled(ModelRequest):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "moderation": (),
        # vLLM's and llama.cpp's extensions
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structured_outputs", "grammar", "json_schema", "chat_template"), ()),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), ()),
        **dict.fromkeys(("stop_token_ids", "bad_words", "documents", "logits_processors"), ([],)),
        **dict.fromkeys(("use_beam_search", "continue_final_message"), (False,)),
        **dict.fromkeys(("include_stop_str_in_output", "min_tokens", "mirostat"), (0,)),
        **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
        **dict.fromkeys(("length_penalty", "typical_p", "repeat_penalty"), (1,)),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="Extension. 0 and -1 keep every token.")
    min_p: float = Field(0.0, ge=0, le=1, description="Extension.")
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100, description="Extension.")
    logit_bias: LogitBias = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: (
        StopString
        | Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS, fail_fast=True)]
    ) = []
    ignore_eos: bool = Field(False, description="Extension. Generate on past an end token.")
    prompt_cache_key: str | None = Field(None, description="Equal keys prefer the same worker.")
    cache_salt: Label = Field("", description="Extension. Only equal salts share cached prompts.")

    def settings(
        self, max_tokens: int | None, logprobs: int | None, echo: bool = False
    ) -> Settings:
        return Settings(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=secrets.randbits(63) if self.seed is None else (self.seed + 2**63) % 2**64 - 2**63,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            echo=echo,
        )


class Chosen(Sampled):
    """A request that is answered with a list of choices."""

    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int | None = Field(None, description="Refused unless it equals n.")
    return_token_ids: bool = Field(False, description="Extension. Adds token_ids to each choice.")

    @model_validator(mode="after")
    def _no_ranking(self) -> Self:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Ask for n choices with logprobs, and rank them.")
        return self
