"""A checkpoint on the Hugging Face Hub, which is downloaded into a folder as it is needed."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from headrace_workers.checkpoint.files import INDEXES
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.repository import Repository

if TYPE_CHECKING:
    from headrace_workers.checkpoint.store import TensorStore

SMALL_FILES = [
    "*config*.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "tokenizer.model",
    "modules.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *INDEXES,
]
_DENSE_MODULE = re.compile(r"\d+_Dense/model.safetensors")


class HubCheckpoint(FolderCheckpoint):
    """The `SMALL_FILES` are here. The weights wait until those have been checked."""

    def __init__(self, repository: Repository) -> None:
        super().__init__(repository.folder, repository.name)
        self._repository = repository

    @cached_property
    def file_names(self) -> list[str]:
        return self._repository.file_names

    @property
    def headers(self) -> "TensorStore | None":
        from headrace_workers.checkpoint.store import TensorStore  # which imports torch

        names = self.weight_names()
        if all((self.folder / name).exists() for name in names):
            return TensorStore.open(self.folder)
        if not names[0].endswith(".safetensors"):
            return None
        listed: dict[str, tuple[str, tuple[int, ...]]] = {}
        for name in names:
            listed |= self._repository.safetensors_header(name)
        return TensorStore.of_headers(listed)

    @property
    def needs_download(self) -> bool:
        return True

    def fetch_weights(self) -> None:
        names = self.weight_names() + [n for n in self.file_names if _DENSE_MODULE.fullmatch(n)]
        self._repository.fetch(names)
