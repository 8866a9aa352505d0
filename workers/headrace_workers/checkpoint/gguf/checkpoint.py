"""A checkpoint in GGUF files, on this machine or on the hub."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.gguf.configs import Converted, config_of
from headrace_workers.checkpoint.gguf.header import (
    ROPE_DIVISORS,
    Entry,
    Header,
    Truncated,
    read_header,
)
from headrace_workers.checkpoint.gguf.tokenizer import adds_bos, tokenizer_of
from headrace_workers.checkpoint.interface import StoredTemplate, StoredTokenizer
from headrace_workers.checkpoint.repository import Repository
from headrace_workers.errors import StartupError

if TYPE_CHECKING:
    from headrace_workers.checkpoint.store import TensorStore

_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_HEADER_BYTES = (1 << 18, 1 << 22, 1 << 24, 1 << 27)  # to try; a vocabulary takes up to 16 MB


class GgufCheckpoint:
    """`files` are the parts of one model, within `folder`. The first has the settings."""

    def __init__(self, folder: Path, files: list[str], name: str) -> None:
        self.name, self._folder, self._files = name, folder, files
        self._mapped: dict[str, np.ndarray] = {}

    @cached_property
    def config(self) -> Config:
        settings, entries = self._settings, self._entries
        kind = settings.text("general.type", default="model")
        if kind != "model" or "token_embd.weight" not in entries:
            finding = f'is of the type "{kind}"' if kind != "model" else "has no token_embd.weight"
            raise StartupError(f"{settings.origin} {finding}. Give the GGUF file of a whole model.")
        divisors = None
        if ROPE_DIVISORS in entries:
            divisors = self._read(entries[ROPE_DIVISORS]).view(np.float32).tolist()
        architecture, vocab = settings.text("general.architecture"), entries["token_embd.weight"]
        return config_of(Converted(settings, architecture, entries, vocab.shape[0], divisors))

    @cached_property
    def tokenizer(self) -> StoredTokenizer:
        return tokenizer_of(self._settings)

    @property
    def image_processor(self) -> Config:
        return Config({}, self._settings.origin)

    @cached_property
    def generation_config(self) -> Config:
        stated = self._settings.values
        values = {name: stated.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return Config(values, self._settings.origin)

    @cached_property
    def chat_templates(self) -> dict[str, StoredTemplate]:
        settings, templates = self._settings, {}
        bos = self.tokenizer.named_tokens.get("bos_token") if adds_bos(settings) else None
        for key in settings.values:
            if f"{key}.".startswith(f"{_TEMPLATE}.") and (source := settings.text(key)):
                if bos and bos not in source and "bos_token" not in source:  # as llama.cpp adds it
                    source = "{{ bos_token }}" + source
                name = key[len(_TEMPLATE) + 1 :] or "default"
                templates[name] = StoredTemplate(source, settings.origin)
        return templates

    @cached_property
    def tensors(self) -> "TensorStore":
        self.fetch_weights()
        return self._store(fetched=True)

    @property
    def headers(self) -> "TensorStore":
        return self._store(fetched=not self.needs_download)

    @property
    def quantization(self) -> Config:
        return Config({}, self._settings.origin)

    @property
    def makes_embeddings(self) -> bool:
        return False

    @property
    def needs_download(self) -> bool:
        return False

    def fetch_weights(self) -> None:
        """They are here already."""

    def _store(self, fetched: bool) -> "TensorStore":
        from headrace_workers.checkpoint.gguf.tensors import restored  # which imports torch
        from headrace_workers.checkpoint.store import TensorStore

        entries = {name: own for name, own in self._entries.items() if name != ROPE_DIVISORS}
        return TensorStore(restored(entries, self._read, self.config), fetched)

    @cached_property
    def _settings(self) -> Config:
        return Config(self._headers[0].settings, self._origin(self._files[0]))

    @cached_property
    def _headers(self) -> list[Header]:
        return [self._header(file) for file in self._files]

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        parts = self._settings.get(int, "split.count", default=0) or 1
        if parts != len(self._files):
            raise StartupError(
                f"{self._settings.origin} is one of {parts} parts, but its name does not say so. "
                f"Name them all as in model-00001-of-{parts:05}.gguf."
            )
        return {name: own for header in self._headers for name, own in header.entries.items()}

    def _origin(self, file: str) -> str:
        return str(self._folder / file)

    def _header(self, file: str) -> Header:
        path, origin = self._folder / file, self._origin(file)
        if not path.exists():
            raise StartupError(f"{origin} is missing. Download all of the model's files.")
        header, size = read_header(path, file, origin), path.stat().st_size
        if size < header.file_bytes:
            raise Truncated(
                f"{origin} is truncated: it has {size:,} bytes, and its index needs "
                f"{header.file_bytes:,}. Download it again."
            )
        return header

    def _read(self, entry: Entry) -> np.ndarray:
        if entry.file not in self._mapped:
            # Linux would refuse a writable map of a file that is larger than memory.
            self._mapped[entry.file] = np.memmap(self._folder / entry.file, mode="r")
        return self._mapped[entry.file][entry.start : entry.stop]


class HubGgufCheckpoint(GgufCheckpoint):
    """Until its weights are wanted, it fetches only the bytes that it reads."""

    def __init__(self, repository: Repository, files: list[str]) -> None:
        super().__init__(repository.folder, files, repository.name)
        self._repository = repository

    @property
    def needs_download(self) -> bool:
        return True

    def fetch_weights(self) -> None:
        self._store(fetched=False)  # which refuses what we could not read, before it is downloaded
        self._repository.fetch(self._files)

    def _origin(self, file: str) -> str:
        return f"{self.name}:{file}"

    def _header(self, file: str) -> Header:
        if (self._folder / file).exists():
            return super()._header(file)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            start, content = Path(scratch, "start"), b""
            for size in _HEADER_BYTES:
                content += self._repository.read(file, len(content), size)
                start.write_bytes(content)
                try:
                    return read_header(start, file, self._origin(file))
                except Truncated:
                    if len(content) < size:  # that was the whole file
                        raise
        raise StartupError(
            f"The header of {self._origin(file)} is longer than {size:,} bytes. Use another copy "
            "of the model."
        )

    def _read(self, entry: Entry) -> np.ndarray:
        if (self._folder / entry.file).exists():
            return super()._read(entry)
        content = self._repository.read(entry.file, entry.start, entry.stop)
        return np.frombuffer(content, np.uint8)
