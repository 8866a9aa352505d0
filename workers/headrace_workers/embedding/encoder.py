"""An encoder, its pooling and any dense layers after it. The modelling code is transformers'."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.store import TensorStore
from headrace_workers.embedding.inputs import InputReader
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.jsonfile import read_text
from headrace_workers.startup.hardware import find_hardware
from headrace_workers.startup.planning import choose_dtype
from headrace_workers.text.vocabulary import Vocabulary

Pooling = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes [inputs, tokens, width] states and a [inputs, tokens, 1] mask."""

# By the newer name, and by the older flag. Several are joined in this order.
_POOLINGS: dict[tuple[str, str], Pooling] = {
    ("cls", "cls_token"): lambda x, mask: x[:, 0],
    ("max", "max_tokens"): lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    ("mean_sqrt_len_tokens",) * 2: lambda x, mask: (x * mask).sum(1) / mask.sum(1).sqrt(),
    ("lasttoken",) * 2: lambda x, mask: x[range(len(x)), mask.sum((1, 2)).long() - 1],
}
_ACTIVATIONS = {"Identity": torch.nn.Identity, "Tanh": torch.nn.Tanh}


class _Module(msgspec.Struct):
    path: str
    type: str


class Encoder:
    def __init__(self, checkpoint: FolderCheckpoint, options: EngineOptions) -> None:
        if options.quantize:
            raise StartupError("--quantize is for models that generate text. Leave it out.")
        hardware = find_hardware(options.device)
        folder, config, store = checkpoint.folder, checkpoint.config, checkpoint.tensors
        exact = options.dtype in (None, "float32")
        self.device = hardware.device
        self.dtype = torch.float32 if exact else choose_dtype(options.dtype, config, hardware)
        self.fingerprint = hashlib.sha256(store.fingerprint()).hexdigest()[:16]

        vocabulary = Vocabulary(checkpoint.tokenizer)
        self._model = _load_model(folder, config, self.dtype).to(self.device)
        self._poolings, self._dense = _read_modules(folder)
        self._dense.to(self.device)
        self.weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())

        settings = Config.read_if_present(folder / "sentence_bert_config.json")
        positions: int = config.size("max_position_embeddings", default=512)
        stated = int(
            min(vocabulary.settings.number("model_max_length", default=positions), positions)
        )
        self.max_tokens: int = min(
            options.max_total_tokens or settings.size("max_seq_length", default=stated), stated
        )
        prompts = Config.read_if_present(folder / "config_sentence_transformers.json")
        prefix = prompts.section("prompts").text(
            prompts.text("default_prompt_name", default=""), default=""
        )
        self.read_inputs = InputReader(
            vocabulary,
            self._model.config.vocab_size,
            self.max_tokens,
            prefix,
            settings.flag("do_lower_case"),
        )
        self.width = self.embed([[0]]).shape[1]

    @torch.inference_mode()
    def embed(self, inputs: list[list[int]]) -> torch.Tensor:
        """float32 [inputs, width] on the CPU, not yet of length 1."""
        longest, filler = max(map(len, inputs)), self._model.config.pad_token_id or 0
        ids = torch.tensor(
            [row + [filler] * (longest - len(row)) for row in inputs], device=self.device
        )
        mask = (torch.arange(longest) < torch.tensor([[len(row)] for row in inputs])).to(
            self.device
        )
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        pooled = torch.cat(
            [pool(states, mask[..., None].float()) for pool in self._poolings], dim=1
        )
        vectors: torch.Tensor = self._dense(pooled).cpu()
        return vectors


def _load_model(folder: Path, config: Config, dtype: torch.dtype) -> Any:
    name = config.text("model_type")
    if name not in transformers.CONFIG_MAPPING or config.flag("is_encoder_decoder"):
        raise StartupError(
            f'The encoder "{name}" cannot be served: transformers has no plain encoder of that '
            "name, and Headrace runs no code from a checkpoint. Use a model such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model, report = transformers.AutoModel.from_pretrained(
        folder,
        config=transformers.CONFIG_MAPPING[name].from_dict(dict(config.values)),
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(
            f"{folder} lacks these tensors: {', '.join(missing)}. Download it again."
        )
    return model.eval()


def _read_modules(folder: Path) -> tuple[list[Pooling], torch.nn.Sequential]:
    path = folder / "modules.json"
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not a list of modules ({error}). Copy it again.") from error

    poolings: list[Pooling] = []
    dense = torch.nn.Sequential()
    for module in modules:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            poolings = _read_poolings(Config.read(folder / module.path / "config.json"))
        elif kind == "Dense":
            dense += _read_dense(folder / module.path)
        elif kind not in ("Transformer", "Normalize"):
            raise StartupError(
                f"{path} has a {kind} module, which Headrace cannot run. Use another model."
            )
    if not poolings:
        raise StartupError(
            f"{path} has no Pooling module, so it makes no sentence vectors. Use another model."
        )
    return poolings, dense


def _read_poolings(config: Config) -> list[Pooling]:
    stated: str | list[str] = config.get(str | list[str], "pooling_mode", default=[])
    names = [stated] if isinstance(stated, str) else stated
    names = names or [name for name, flag in _POOLINGS if config.flag(f"pooling_mode_{flag}")]
    known = {name: pooling for (name, _), pooling in _POOLINGS.items()}
    if not names or set(names) - set(known) or config.flag("pooling_mode_weightedmean_tokens"):
        raise config.error(f"the pooling is not among {', '.join(known)}")
    return [known[name] for name in names]


def _read_dense(folder: Path) -> torch.nn.Sequential:
    config = Config.read(folder / "config.json")
    activation = config.text("activation_function", default="Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise config.error(f"the activation {activation} is not among {', '.join(_ACTIVATIONS)}")
    layer = torch.nn.Linear(
        config.size("in_features"), config.size("out_features"), config.flag("bias", default=True)
    )
    tensors = TensorStore.open(folder).tensors
    layer.load_state_dict(
        {name.removeprefix("linear."): stored.read() for name, stored in tensors.items()}
    )
    return torch.nn.Sequential(layer, _ACTIVATIONS[activation]())
