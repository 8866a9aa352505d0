"""What a worker needs of a checkpoint, wherever it is kept. This does not import torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from headrace_workers.checkpoint.config import Config

if TYPE_CHECKING:
    from headrace_workers.checkpoint.store import TensorStore


@dataclass(frozen=True)
class StoredTokenizer:
    description: dict[str, Any]  # in the format of tokenizer.json
    origin: str
    settings: Config  # as in tokenizer_config.json
    named_tokens: dict[str, str]  # such as "eos_token", with its spelling
    end_ids: frozenset[int]  # those that the model's configs list


class StoredTemplate(NamedTuple):
    source: str
    origin: str


class Checkpoint(Protocol):
    """Each part is read at its first use, so that cheap checks can come before costly ones."""

    @property
    def name(self) -> str:
        """What to call it in messages."""

    @property
    def config(self) -> Config: ...

    @property
    def tokenizer(self) -> StoredTokenizer: ...

    @property
    def generation_config(self) -> Config:
        """How its makers would sample it. Empty if they do not say."""

    @property
    def image_processor(self) -> Config:
        """How its images are resized and normalized. Empty if it does not say."""

    @property
    def chat_templates(self) -> dict[str, StoredTemplate]:
        """By name. The usual one is "default", and a base model has none."""

    @property
    def tensors(self) -> "TensorStore":
        """Fetches the weights if they are not on this machine yet."""

    @property
    def headers(self) -> "TensorStore | None":
        """The tensors' names, types and shapes, without fetching. None if they cannot be had."""

    @property
    def quantization(self) -> Config:
        """What the checkpoint says of its formats. The tensors themselves outrank it."""

    @property
    def makes_embeddings(self) -> bool:
        """Or scores. Either way it generates no text."""

    @property
    def needs_download(self) -> bool: ...

    def fetch_weights(self) -> None: ...
