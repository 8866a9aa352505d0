"""Other architectures: transformers' own modelling code, with our attention and linear layers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.pytorch_utils import Conv1D

from headrace_kernels.attention.attend import Scoring, attend
from headrace_kernels.attention.paged import Heads
from headrace_kernels.attention.rotate import rotate_and_store
from headrace_kernels.lora.tiles import AdapterTiles
from headrace_kernels.runtime.errors import KernelError
from headrace_workers.cache.specs import Paged
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.inventory import Naming
from headrace_workers.errors import StartupError
from headrace_workers.model.families import FAMILIES
from headrace_workers.model.interface import Blueprint, LayerCache, StepInputs
from headrace_workers.model.linear import Linear, Projection, Weights
from headrace_workers.model.parts.attention import describe_attention

log = logging.getLogger(__name__)

_ATTENTION = "headrace_paged"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@dataclass
class _Step:
    inputs: StepInputs
    caches: Sequence[LayerCache]
    heads: Heads
    windows: Sequence[int | None]
    name: str
    dtype: torch.dtype
    layers_done: int = 0


class _LinearModule(nn.Module):
    def __init__(self, linear: Linear, in_float32: bool = False) -> None:
        super().__init__()
        self._linear, self._in_float32 = linear, in_float32
        self.adapters: AdapterTiles | None = None  # of the step; transformers would not pass them

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, linear = x.flatten(0, -2).contiguous(), self._linear
        out = linear.in_float32(rows) if self._in_float32 else linear(rows, self.adapters)
        return out.view(*x.shape[:-1], -1)


class BorrowedModel:
    draft_head = None

    def __init__(self, config: Any, heads: Heads, weights: Weights, context: int) -> None:
        self._heads, self._name = heads, config.model_type
        self._windows = _windows(config)
        self._has_run = False
        self._model = _skeleton(config)
        _fill(self._model, weights)
        self._dtype = self._model.get_input_embeddings().weight.dtype

        # The body runs on every row and the head on a few. What a model does after its head
        # (scaling, capping) is in its outer forward, so that is run around a body that is skipped.
        body = self._model.get_decoder()
        self._body = body.forward
        self._linears = [each for each in body.modules() if isinstance(each, _LinearModule)]
        body.forward = lambda *_, inputs_embeds, **__: BaseModelOutputWithPastAndCrossAttentions(
            last_hidden_state=inputs_embeds
        )

    def forward(self, inputs: StepInputs, caches: Sequence[LayerCache]) -> torch.Tensor:
        step = _Step(inputs, caches, self._heads, self._windows, self._name, self._dtype)
        ids, positions = inputs.token_ids.long()[None], inputs.batches[0].positions.long()[None]
        for linear in self._linears:
            linear.adapters = inputs.batches[0].adapters
        with self._on_trial():
            result = self._body(
                input_ids=ids, position_ids=positions, use_cache=False, headrace_step=step
            )
        if step.layers_done != len(caches):
            raise _refusal(
                self._name, f"{step.layers_done} of its {len(caches)} layers used our attention"
            )
        hidden: torch.Tensor = result.last_hidden_state[0]
        return hidden if inputs.wanted_rows is None else hidden.index_select(0, inputs.wanted_rows)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with self._on_trial():
            result = self._model(inputs_embeds=hidden[None], use_cache=False)
        self._has_run = True
        logits: torch.Tensor = result.logits[0]
        return logits.float().contiguous()

    def _on_trial(self) -> AbstractContextManager[None]:
        """Until the model has given logits once, a failure means that it cannot be served."""
        failure = "its code in transformers does not run with our attention and linear layers"
        return nullcontext() if self._has_run else _refusing(self._name, failure)


def blueprint(stored: Config) -> Blueprint:
    name = stored.text("model_type")
    if name not in transformers.CONFIG_MAPPING:
        raise _refusal(
            name,
            f"transformers {transformers.__version__} does not know it, and Headrace runs no code "
            "from a checkpoint",
        )
    values = {k: v for k, v in stored.values.items() if k != "quantization_config"}
    try:
        config: Any = transformers.CONFIG_MAPPING[name].from_dict(values)
    except Exception as error:  # transformers' validators raise many kinds
        raise stored.error(f"transformers finds a fault: {error}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise _refusal(name, "it is not a decoder-only language model")
    with _refusing(name, "transformers cannot build it from this config"):
        reason = _obstacle(config)
        if reason:
            raise _refusal(name, reason)
        queries = config.num_attention_heads
        heads = Heads(
            queries,
            getattr(config, "num_key_value_heads", None) or queries,
            getattr(config, "head_dim", None) or config.hidden_size // queries,
        )
    windows, context = _windows(config), config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, it would change every row's rotations
        context = rope.get("original_max_position_embeddings", context)
    log.warning(
        "%s is not one of our own families. It runs through transformers' modelling code with our "
        "paged attention, and without CUDA graphs, which is slower.",
        name,
    )
    return Blueprint(
        runs_on=f"transformers' code for {name}",
        mixers=[describe_attention(heads, window) for window in windows],
        caches=[Paged(heads.kv, heads.padded_dim, window) for window in windows],
        width=config.hidden_size,
        vocab=config.vocab_size,
        context=context,
        replayable=False,
        naming=Naming(),
        build=partial(BorrowedModel, config, heads),
    )


def _obstacle(config: Any) -> str | None:
    text = config.get_text_config()
    if text is not config:
        return "it has experts" if getattr(text, "num_experts", None) else "it is multimodal"
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class.is_backend_compatible():
        return "its code in transformers does not declare support for other attention backends"
    odd = set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS
    if odd:
        return f"it has {', '.join(sorted(odd))} layers"
    with torch.device("meta"):  # experts would take gigabytes, if only for a moment
        if any(parameter.dim() > 2 for parameter in _skeleton(config).parameters()):
            return "it has experts or convolutions"
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder"
    if not getattr(config, "max_position_embeddings", None):
        return "its config gives no max_position_embeddings"
    return None


def _windows(config: Any) -> list[int | None]:
    """Those that the config states by layer. Any other is known only once its layer runs."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _refusal(name: str, reason: str) -> StartupError:
    ours = ", ".join(dict.fromkeys(family.__name__ for family in FAMILIES.values()))
    return StartupError(
        f'The architecture "{name}" cannot be served: {reason}. Use a model of another kind; '
        f"these run fastest: {ours}."
    )


@contextmanager
def _refusing(name: str, failure: str) -> Iterator[None]:
    """Modelling code raises many kinds of error. Those that are not ours become one sentence."""
    try:
        yield
    except (StartupError, KernelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        words = str(error).strip().partition("\n")[0]
        raise _refusal(name, f"{failure} ({type(error).__name__}: {words})") from error


def _skeleton(config: Any) -> Any:
    """The model without its parameters, but with its buffers, which few checkpoints hold."""

    def empty(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    transformers.AttentionInterface.register(_ATTENTION, _paged_attention)
    with nn.modules.module.register_module_parameter_registration_hook(empty):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=_ATTENTION, dtype=torch.float32
        )
    return model.eval()


def _fill(model: Any, weights: Weights) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    in_body = set(model.get_decoder().modules())
    saved = model.state_dict().keys()
    saved_buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    stored_head = "embed_out" if weights.has("embed_out.weight") else names[head]  # for GPT-NeoX
    tied = head.weight is embedding.weight
    shared = weights.shared(f"{names[embedding]}.weight", f"{stored_head}.weight") if tied else None
    for module, name in names.items():
        if module is head and shared:
            continue
        if isinstance(module, nn.Linear | Conv1D):
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            projection = Projection(
                {stored_head if module is head else name: outputs},
                inputs,
                needs_bias=module.bias is not None,
                exact=module is head,
                transposed=transposed,
                takes_adapters=module in in_body,
            )
            model.set_submodule(name, _LinearModule(weights.linear(projection), module is head))
            continue
        for part, parameter in list(module.named_parameters(recurse=False)):
            stored = shared if module is embedding and shared else f"{name}.{part}"
            tensor = weights.tensor(stored, *parameter.shape)
            setattr(module, part, nn.Parameter(tensor, requires_grad=False))
    for name, buffer in saved_buffers.items():
        if buffer.is_floating_point() and weights.has(name):
            buffer.copy_(weights.tensor(name, *buffer.shape, dtype=buffer.dtype))
    if shared:
        bias = None if head.bias is None else weights.tensor(f"{stored_head}.bias", len(head.bias))
        linear = Linear.dense(embedding.weight, bias)
        model.set_submodule(names[head], _LinearModule(linear, in_float32=True))
    model.to(embedding.weight.device)


def _paged_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    headrace_step: _Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, rows, dim] tensors, already rotated, and returns [1, rows, heads, dim]."""
    step, heads = headrace_step, headrace_step.heads
    found = [(x.shape[1], x.shape[3]) for x in (query, key, value)]
    if found != [(heads.queries, heads.dim), *[(heads.kv, heads.dim)] * 2]:
        raise _refusal(step.name, f"its heads and their sizes {found} are not those of its config")
    extras = attention_mask, *(others.get(k) for k in ("s_aux", "position_bias", "alibi"))
    if any(extra is not None for extra in extras):
        raise _refusal(step.name, "its attention has a mask, a bias or sinks of its own")

    layer_cache, declared_window = step.caches[step.layers_done], step.windows[step.layers_done]
    cache, batch = layer_cache.paged(heads), layer_cache.batch(step.inputs)
    step.layers_done += 1
    qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1)
    queries = rotate_and_store(qkv.flatten(1).to(step.dtype).contiguous(), cache, batch, heads)
    scoring = Scoring(scaling or heads.dim**-0.5, declared_window or sliding_window, softcap)
    mixed = attend(queries, cache, batch, heads, scoring)
    return mixed.view(1, -1, heads.queries, heads.dim), None
