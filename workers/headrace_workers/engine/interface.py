"""What goes into an engine and what comes out. Importing this does not import torch."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, Self

from msgspec import Struct

from headrace_workers.images.interface import NoImages, PlacedImage

if TYPE_CHECKING:
    from headrace_workers.images.processors import Processor

Finish = Literal["stop", "length", "error"]
"""Why a request ended: an end token, its token limit, or what `Output.error` says."""

MAX_DRAFTS = 15


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are chosen. A draw depends on (seed, choice, position) and the logits alone."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0


class Constraint(Protocol):
    """A grammar or other rule, at the point that a request's known tokens have reached."""

    @property
    def binds(self) -> bool:
        """If not, the tokens of the next two steps need no mask."""

    @property
    def takes_drafts(self) -> bool: ...

    @classmethod
    def masks(cls, constraints: Sequence[Self], drafts: Sequence[list[int]]) -> "array[int]":
        """Equal runs of int32 words, in which bit i is set if token i may come next.

        Each constraint has one as it stands, and one for after each of its drafts.
        """

    def advance(self, token: int) -> str | None:
        """Returns the reason, if the grammar cannot go on."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that is loaded."""

    slot: int
    digest: str  # of its weights
    # New at each load. A cancelled request may see its slot rewritten during its last step, and a
    # later load of the same weights must not find that step in the prefix cache.
    cache_salt: bytes


class AdapterSlots(Protocol):
    @property
    def count(self) -> int: ...

    def load(self, slot: int, source: str) -> Adapter:
        """From a folder or a hub id, on any thread. No request may still need the slot."""


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int  # counts `generated` too; 0 only reads the prompt
    sampling: Sampling = field(default_factory=Sampling)
    generated: Sequence[int] = ()  # what an earlier attempt delivered; never output again
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    score_prompt: bool = False  # report logprobs for the prompt too, at the cost of prefix hits
    constraint: Constraint | None = None
    idle: bool = False  # runs in what other requests leave, and gives way to them
    cache_salt: bytes = b""  # only requests with equal salts share cached prefixes
    header_tokens: int = 0  # how many of the prompt's last tokens open a chat's assistant turn
    tenant: str = ""  # the tenants that have prompts to prefill share each step
    weight: float = 1.0  # its tenant's, in that sharing
    prediction: Sequence[int] = ()  # what the output is likely to be, for drafts
    adapter: Adapter | None = None
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One position under the model's own distribution, before bias, penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first
    rank: int = 0  # of the chosen token, from 1; only for a prompt's tokens


class Output(Struct, gc=False):
    """One step's news of one request. After a `finish`, the engine has forgotten the request."""

    id: str
    tokens: list[int]  # an end token is included
    finish: Finish | None = None
    error: str | None = None
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    logprobs: list[Logprobs] | None = None  # one for each of `tokens`
    prompt_logprobs: list[Logprobs] | None = None  # first output only; from prompt[1] on


@dataclass(frozen=True, slots=True)
class Limits:
    max_total_tokens: int  # prompt plus output; the cache holds at least one such request
    max_sequences: int
    step_tokens: int  # the token budget of one step
    vocab_size: int
    recurrent: bool = False  # the model has a recurrent state, so `header_tokens` matters
    long_from: int | None = None  # longrope: the length from which sequences are rotated otherwise
    max_drafts: int = 0  # for one sequence in one step
    has_draft_head: bool = False
    adapter_slots: int = 0
    has_image_axes: bool = False  # an image takes up fewer of RoPE's positions than it has tokens
    whole_image_tokens: int = 0  # if an image must be prefilled in one step, the most that it has
    graph_rows: int = 512  # the largest CUDA graph; in larger steps, launches keep up with the GPU

    @property
    def step_rows(self) -> int:
        """A step overruns its budget to finish such an image."""
        return self.step_tokens + self.whole_image_tokens

    @property
    def decode_rows(self) -> int:
        """The most rows that draw in one step. Drafts seldom pay beyond 128."""
        return max(self.max_sequences, min(self.max_sequences * (1 + self.max_drafts), 128))


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    backlog_tokens: Mapping[str, int]  # by tenant, live prompt tokens still to be computed
    free_blocks: int  # includes cached blocks that nobody holds
    total_blocks: int
    preemptions: int  # since the start
    idle_backlog_tokens: int
    idle_blocks: int  # which live requests may take
    block_tokens: float  # the tokens of one sequence that a block holds, on average over its layers
    state_blocks: int  # what each sequence needs besides, however short it is
    drafted_tokens: int = 0  # these two since the start
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The user's choices. None means: decide from the checkpoint and the machine."""

    device: str | None = None  # "cpu", "cuda" or "cuda:N"
    dtype: str | None = None  # "float32", "float16" or "bfloat16"
    quantize: str | None = None
    max_total_tokens: int | None = None
    max_sequences: int | None = None
    step_tokens: int | None = None
    cache_tokens: int | None = None
    weight_only: bool = False  # activations stay in 16 bits, whatever the checkpoint declares
    fp8_activations: bool = False  # for any quantized weights
    gpu_memory_share: float | None = None  # of a GPU's whole memory, the most to plan for
    speculate: bool = True
    adapters: dict[str, str] = field(default_factory=dict)  # each one's folder or hub id, by name
    max_adapters: int | None = None
    max_adapter_rank: int | None = None
    fp8_cache: bool = False
    language_model_only: bool = False
    processor_settings: str = "{}"  # as JSON, in place of the image processor's own


class Engine(Protocol):
    """One thread drives an engine. `limits` and `load` may be read from any thread."""

    @property
    def limits(self) -> Limits: ...

    @property
    def load(self) -> Load:
        """As of the last step."""

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""

    def add(self, request: Request) -> None:
        """Raises ValueError for an empty prompt or a request outside `limits`."""

    def cancel(self, request_id: str) -> None:
        """Forget a request and free its blocks. An unknown id is ignored."""

    def step(self) -> list[Output]:
        """Launch the next step, then wait for the one before it and return what that made."""


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    device: str
    dtype: str
    weight_bytes: int
    fingerprint: str  # equal for workers that can finish each other's jobs
    images: "Processor | NoImages" = field(default_factory=NoImages)
    adapter_slots: AdapterSlots | None = None
    adapter_sources: Mapping[str, str] = field(default_factory=dict)  # planned for, to be loaded
