"""A checkpoint in a folder that is laid out as a Hugging Face repository."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.files import INDEXES, choose_weights, shards_of
from headrace_workers.checkpoint.interface import StoredTemplate, StoredTokenizer
from headrace_workers.errors import StartupError
from headrace_workers.jsonfile import read_json, read_text

if TYPE_CHECKING:
    from headrace_workers.checkpoint.store import TensorStore

_SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt")
_FOREIGN_TOKENIZER_FILES = ("tekken.json", "tiktoken.model")  # which need their makers' code
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")


class FolderCheckpoint:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        self.name = name or str(folder)

    @cached_property
    def config(self) -> Config:
        return Config.read(self.folder / "config.json")

    @cached_property
    def tokenizer(self) -> StoredTokenizer:
        settings = self._optional("tokenizer_config.json")
        older = self._optional("special_tokens_map.json")
        named_tokens = {}
        for name in _NAMED_TOKENS:
            token = settings.values.get(name) or older.values.get(name)
            spelling = token.get("content") if isinstance(token, dict) else token
            if spelling and isinstance(spelling, str):
                named_tokens[name] = spelling
        origin = str(self.folder / "tokenizer.json")
        description = _with_listed_tokens(self._tokenizer_description(), settings)
        return StoredTokenizer(description, origin, settings, named_tokens, self._end_ids())

    @cached_property
    def generation_config(self) -> Config:
        return self._optional("generation_config.json")

    @cached_property
    def image_processor(self) -> Config:
        nested = self._optional("processor_config.json").section("image_processor")
        return nested if nested.values else self._optional("preprocessor_config.json")

    @cached_property
    def chat_templates(self) -> dict[str, StoredTemplate]:
        named = sorted(self.folder.glob("additional_chat_templates/*.jinja"))
        return self._main_templates() | {path.stem: read_template(path) for path in named}

    def _main_templates(self) -> dict[str, StoredTemplate]:
        path = self.folder / "chat_template.jinja"
        if path.exists():
            return {"default": read_template(path)}
        config = self._optional("chat_template.json")
        if not config.values:
            config = self._optional("tokenizer_config.json")
        found: str | list[dict[str, str]] = config.get(
            str | list[dict[str, str]], "chat_template", default=[]
        )
        entries = [{"name": "default", "template": found}] if isinstance(found, str) else found
        return {
            entry.get("name", ""): StoredTemplate(entry["template"], config.origin)
            for entry in entries
            if entry.get("template")
        }

    @cached_property
    def tensors(self) -> "TensorStore":
        from headrace_workers.checkpoint.store import TensorStore  # which imports torch

        self.fetch_weights()
        return TensorStore.open(self.folder)

    @property
    def headers(self) -> "TensorStore | None":
        return self.tensors

    @cached_property
    def quantization(self) -> Config:
        keys = "quantization_config", "compression_config"
        inline = self.config.section(*keys)
        if not inline.values:
            inline = self.config.language_model.section(*keys)
        beside = self._optional("quantize_config.json")
        origin = inline.origin if inline.values else beside.origin
        return Config({**beside.values, **inline.values}, origin)

    @property
    def needs_download(self) -> bool:
        return False

    def fetch_weights(self) -> None:
        """They are here already."""

    @property
    def makes_embeddings(self) -> bool:
        """Or scores, if it `reranks`. Either way it generates no text."""
        return (self.folder / "modules.json").exists() or self.reranks

    @property
    def reranks(self) -> bool:
        listed: list[str] = self.config.get(list[str], "architectures", default=[])
        is_classifier = any(name.endswith("ForSequenceClassification") for name in listed)
        if not (self.folder / "modules.json").exists():  # which sentence-transformers writes
            return is_classifier
        kind = self._optional("config_sentence_transformers.json").text("model_type", default="")
        return is_classifier and kind == "CrossEncoder"

    @cached_property
    def file_names(self) -> list[str]:
        return [path.name for path in self.folder.iterdir()]

    def weight_names(self) -> list[str]:
        """Refuses a model whose weights we cannot use."""
        names = choose_weights(self.file_names, self.name)
        return shards_of(self.folder / names[0]) if names[0] in INDEXES else names

    def _optional(self, name: str) -> Config:
        return Config.read_if_present(self.folder / name)

    def _end_ids(self) -> frozenset[int]:
        model = self._optional("config.json")
        found: set[int] = set()
        for config in (self.generation_config, model, model.language_model):
            ids: int | list[int] = config.get(int | list[int], "eos_token_id", default=[])
            found.update([ids] if isinstance(ids, int) else ids)
        return frozenset(token for token in found if token >= 0)

    def _tokenizer_description(self) -> dict[str, Any]:
        """tokenizer.json is the authority. Without it, transformers converts the older files."""
        folder = self.folder
        if (folder / "tokenizer.json").exists():
            return read_json(folder / "tokenizer.json")
        if not any((folder / name).exists() for name in _SLOW_TOKENIZER_FILES):
            if foreign := set(_FOREIGN_TOKENIZER_FILES).intersection(self.file_names):
                raise StartupError(
                    f"{self.name} has its tokenizer only as {min(foreign)}, which Headrace does "
                    "not read. Use a copy of the model that has tokenizer.json, or add that file "
                    "to a folder with this one's files."
                )
            raise StartupError(
                f"{folder} has no tokenizer: none of tokenizer.json, "
                f"{', '.join(_SLOW_TOKENIZER_FILES)} is there. Copy the tokenizer's files from the "
                "original model."
            )
        from transformers import AutoTokenizer

        try:
            converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return dict(json.loads(converted.backend_tokenizer.to_str()))
        except Exception as error:  # the library raises many kinds
            raise StartupError(
                f"{folder} has no tokenizer.json, and transformers cannot make one from its other "
                f"files ({type(error).__name__}: {error}). Copy tokenizer.json from the original "
                "model."
            ) from error


def _with_listed_tokens(description: dict[str, Any], settings: Config) -> dict[str, Any]:
    """With the added tokens that only tokenizer_config.json lists, as transformers has them."""
    listed: dict[int, dict[str, Any]] = settings.get(
        dict[int, dict[str, Any]], "added_tokens_decoder", default={}
    )
    added = description.get("added_tokens") or []
    known = {token.get("content") for token in added}
    missing = []
    for id, values in sorted(listed.items()):
        token = Config(values, settings.origin)
        content, special = token.text("content"), token.flag("special")
        if content not in known:
            flags = {name: token.flag(name) for name in ("single_word", "lstrip", "rstrip")}
            flags |= {
                "special": special,
                "normalized": token.flag("normalized", default=not special),
            }
            missing.append({"id": id, "content": content, **flags})
    return description | {"added_tokens": [*added, *missing]} if missing else description


def read_template(path: Path) -> StoredTemplate:
    """From a Jinja file, or from a JSON file with the key `chat_template`."""
    source = Config.read(path).text("chat_template") if path.suffix == ".json" else read_text(path)
    if "messages" not in source:
        raise StartupError(
            f"{path} never uses `messages`, so it is no chat template. Give a Jinja file that does."
        )
    return StoredTemplate(source, str(path))
