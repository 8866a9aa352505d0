"""A LoRA adapter as peft saves it, in a folder or on the hub."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from headrace_kernels.lora.lora import MAX_RANK
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.repository import Repository
from headrace_workers.checkpoint.store import Stored, TensorStore
from headrace_workers.errors import StartupError

A, B = ".lora_A.weight", ".lora_B.weight"

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE = "Merge the adapter into its model, and serve that."

# With any of these, a module's output is something other than base(x) + scale * B(A(x)).
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "modules_to_save": "whole saved modules, such as embeddings",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "adapters on experts or other bare parameters",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias in B",
}
# These start by changing the base's weights, and the adapter then fits only the changed ones.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e300)]


@dataclass(frozen=True)
class StoredAdapter:
    source: str
    base: str  # what it says that it was trained on, which is only a hint
    tensors: TensorStore  # each module's A and B, with the module's scale already in B

    @property
    def rank(self) -> int:
        """The largest of any module."""
        return max(x.shape[0] for name, x in self.tensors.tensors.items() if name.endswith(A))


def open_adapter(source: str) -> StoredAdapter:
    """Reads the config and the tensors' headers, and refuses what cannot be served."""
    config_path, weights_path = _files(source)
    config = Config.read(config_path)
    _refuse_unsupported(config, source)
    stored = TensorStore.of_files([weights_path]).tensors
    tensors = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
    others = [name for name in tensors if not name.endswith((A, B))]
    if others:
        raise StartupError(
            f"The adapter {source} holds more than the A and B of linear layers, such as "
            f"{', '.join(others[:3])}. Saved embeddings, adapters on embeddings, and biases are "
            f"not supported. {_MERGE}"
        )
    if not tensors:
        raise StartupError(f"{weights_path} holds no tensors. Save the adapter again.")

    for module in dict.fromkeys(name.removesuffix(A).removesuffix(B) for name in tensors):
        rank = _rank(tensors, module, weights_path)
        if rank > MAX_RANK:
            raise StartupError(
                f"In the adapter {source}, {module} has rank {rank}, but the most that can be "
                f"served is {MAX_RANK}. {_MERGE}"
            )
        tensors[module + B] = _scaled(tensors[module + B], _scale(config, module, rank))
    base = config.text("base_model_name_or_path", default="")
    return StoredAdapter(source, base, TensorStore(tensors))


def _files(source: str) -> tuple[Path, Path]:
    """The config and the weights, on this machine."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise StartupError(f"{source} is a file. Give the folder that holds it and {_CONFIG}.")
    if not folder.is_dir():
        if source.startswith(".") or folder.is_absolute():
            raise StartupError(
                f"There is no folder {folder.absolute()}. Give the adapter's folder, or its hub id."
            )
        repository = Repository(source, None, [_CONFIG])
        repository.fetch([_weights_among(repository.file_names, source)])
        folder = repository.folder
    weights = _weights_among([path.name for path in folder.iterdir()], source)
    return folder / _CONFIG, folder / weights


def _weights_among(names: Collection[str], source: str) -> str:
    weights = next((name for name in _WEIGHTS if name in names), None)
    if weights is None or _CONFIG not in names:
        raise StartupError(
            f"{source} is no adapter of peft's: it has no {_CONFIG if weights else _WEIGHTS[0]}. "
            "Give what the adapter's save_pretrained wrote."
        )
    return weights


def _refuse_unsupported(config: Config, source: str) -> None:
    def refusal(key: str, what: str, advice: str = _MERGE) -> StartupError:
        setting = f'"{key}" is {json.dumps(config.values[key])[:80]}'
        return StartupError(
            f"The adapter {source} needs {what} ({setting}), which is not supported. {advice}"
        )

    if config.text("peft_type", default="LORA").upper() != "LORA":
        raise refusal("peft_type", "another method than LoRA")
    if config.text("bias", default="none") != "none":
        raise refusal("bias", "trained biases")
    for key, value in config.values.items():
        is_unknown_switch = key.startswith("use_") and key != "use_rslora"
        if value and (key in _UNSUPPORTED or is_unknown_switch):
            raise refusal(key, _UNSUPPORTED.get(key, "a variant of LoRA"))
    if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        advice = (
            "Convert it to plain LoRA with peft. If the model that you serve has those changes "
            "already, set that key to true."
        )
        raise refusal("init_lora_weights", "changes to its base's weights", advice)


def _rank(tensors: Mapping[str, Stored], module: str, path: Path) -> int:
    a, b = tensors.get(module + A), tensors.get(module + B)
    if a is None or b is None:
        finding = f"{module} has no {'lora_A' if a is None else 'lora_B'}"
    elif len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1]:
        finding = f"the A and B of {module} have the shapes {list(a.shape)} and {list(b.shape)}"
    elif not all(x.dtype and x.dtype.is_floating_point for x in (a, b)):
        finding = f"the A and B of {module} are {a.dtype} and {b.dtype}"
    else:
        return a.shape[0]
    raise StartupError(
        f"In {path}, {finding}. Each module needs floats, as [rank, inputs] and [outputs, rank]. "
        "Save the adapter again."
    )


def _scale(config: Config, module: str, rank: int) -> float:
    stated_rank = _by_pattern(config, "rank_pattern", module) or config.size("r", default=8)
    if stated_rank != rank:
        raise config.error(f"{module} has rank {stated_rank:g}, but its tensors have rank {rank}")
    alpha = _by_pattern(config, "alpha_pattern", module) or config.number("lora_alpha", default=8.0)
    return float(alpha / rank**0.5 if config.flag("use_rslora") else alpha / rank)


def _by_pattern(config: Config, key: str, module: str) -> float | None:
    """The value of the first pattern that matches the end of the module's name, from a dot on."""
    patterns: dict[str, Any] = config.get(dict[str, _Positive], key, default={})
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        except re.error as error:
            raise config.error(f'"{key}" has {pattern!r}, which is no pattern: {error}') from error
    return None


def _scaled(stored: Stored, scale: float) -> Stored:
    return Stored(torch.float32, stored.shape, lambda: stored.read().float() * scale)
