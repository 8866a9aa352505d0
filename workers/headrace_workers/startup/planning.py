"""All that can be decided about a model without reading its weights."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.gemm.w8a8 import FP8_CAPABILITY
from headrace_kernels.lora.lora import RANK_MULTIPLE
from headrace_kernels.runtime import round_up
from headrace_workers.checkpoint.adapter import open_adapter
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats import refuse_foreign_formats
from headrace_workers.checkpoint.formats.activations import declared_kinds
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.quantize import MODES, Mode
from headrace_workers.checkpoint.store import TensorStore
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.images.interface import NoImages
from headrace_workers.model import decoder
from headrace_workers.model.adapters import AdapterRoom
from headrace_workers.model.families import FAMILIES
from headrace_workers.model.interface import Blueprint
from headrace_workers.model.linear import EightBit
from headrace_workers.model.shard import WHOLE, Shard
from headrace_workers.model.survey import Estimate, Survey
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.memory import MemoryPlan, plan_memory, require_fit
from headrace_workers.startup.vision import TowerPlan, plan_tower

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {  # Text Generation Inference's names
    "bitsandbytes": "int8",
    "eetq": "int8",
    "bitsandbytes-nf4": "nf4",
    "bitsandbytes-fp4": "fp4",
}
_SPARE_ADAPTER_SLOTS = 2
_PREPARED = (
    "gptq",
    "awq",
    "compressed-tensors",
    "mxfp4",
    "nvfp4",
)  # these only assert what the checkpoint is


@dataclass(frozen=True)
class StartupPlan:
    checkpoint: Checkpoint
    blueprint: Blueprint
    mode: Mode | None
    survey: Survey
    hardware: Hardware
    dtype: torch.dtype
    memory: MemoryPlan
    eight_bit: EightBit
    vision: TowerPlan | NoImages
    adapter_room: AdapterRoom | None

    @cached_property
    def fingerprint(self) -> str:
        """Equal for workers that can finish each other's jobs, whatever their numbers of ranks."""
        deciding = [self.checkpoint.config.values, self.mode and self.mode.name]
        if self.memory.cache_dtype != self.dtype:  # only then, so that older workers' still match
            deciding.append("fp8 cache")
        settings = json.dumps(deciding, sort_keys=True).encode()
        return hashlib.sha256(settings + self.checkpoint.tensors.fingerprint()).hexdigest()[:16]


def read_blueprint(config: Config, shard: Shard = WHOLE) -> Blueprint:
    model_type = config.text("model_type")
    family = FAMILIES.get(model_type)
    if family:
        return decoder.blueprint(family(config), shard)
    if shard.size > 1:
        raise StartupError(
            f"A {model_type} model runs in transformers' own code, which Headrace cannot split "
            f"across {shard.size} ranks. Leave --tensor-parallel-size out."
        )
    from headrace_workers.model import fallback  # importing transformers takes seconds

    return fallback.blueprint(config)


def make_plan(
    checkpoint: Checkpoint,
    headers: TensorStore | None,
    blueprint: Blueprint,
    hardware: Hardware,
    options: EngineOptions,
) -> StartupPlan:
    """Without `headers`, every tensor is taken to be present and unquantized."""
    vision = plan_tower(checkpoint, headers, options)
    drafting, plan, objection = blueprint.with_draft_head, None, None
    if options.speculate and drafting and headers and drafting.draft_head in headers.tensors:
        try:
            plan = _plan(checkpoint, headers, drafting, vision, hardware, options)
            _require_room_beside_draft_head(plan, options)
        except StartupError as error:
            plan, objection = None, error
    plan = plan or _plan(checkpoint, headers, blueprint, vision, hardware, options)
    if objection:
        log.warning("Drafting by lookup alone. With the checkpoint's draft head: %s", objection)
    context = plan.memory.limits.max_total_tokens
    if not options.max_total_tokens and context < blueprint.context:
        log.warning(
            "The context is %d tokens, which is what the cache holds; the model allows %d.",
            context,
            blueprint.context,
        )
    return plan


def _require_room_beside_draft_head(plan: StartupPlan, options: EngineOptions) -> None:
    """Speed is not worth a context that is too short for an agent, unless the user chose it."""
    context, is_chosen = plan.memory.limits.max_total_tokens, options.max_total_tokens
    if not (is_chosen or options.cache_tokens) and context < min(plan.blueprint.context, 32_768):
        raise StartupError(
            f"the context would be only {context} tokens. To accept that, give "
            f"--max-total-tokens {context}."
        )


def _plan(
    checkpoint: Checkpoint,
    headers: TensorStore | None,
    blueprint: Blueprint,
    vision: TowerPlan | NoImages,
    hardware: Hardware,
    options: EngineOptions,
) -> StartupPlan:
    def surveyed(mode: Mode | None) -> Survey:
        survey = (
            Survey(checkpoint, headers, blueprint.naming, mode)
            if headers
            else Estimate(checkpoint, mode)
        )
        blueprint.build(survey, 1)
        survey.refuse_faults()
        return survey

    hardware = hardware.within(options.gpu_memory_share)
    refuse_foreign_formats(checkpoint.name, checkpoint.quantization, headers or TensorStore({}))
    _check_lengths(blueprint, options)
    survey = surveyed(None)
    _check_hints(survey)
    mode = _choose_mode(options.quantize, survey, checkpoint.name)
    if mode:
        survey = surveyed(mode)
    dtype = choose_dtype(options.dtype, checkpoint.config, hardware)
    room = _plan_adapters(options, survey, blueprint)

    tower, on_demand = vision if isinstance(vision, TowerPlan) else None, False
    if not hardware.is_gpu:
        dtype, on_demand = _economize(blueprint, survey, tower, room, hardware, dtype, options)

    def replan(
        survey: Survey = survey, options: EngineOptions = options, tower: TowerPlan | None = tower
    ) -> MemoryPlan:
        return plan_memory(blueprint, survey, hardware, dtype, options, on_demand, tower, room)

    memory = replan()

    shrunk = replace(options, max_total_tokens=None, cache_tokens=None)
    lean = replace(shrunk, max_sequences=8, step_tokens=512)
    lean_flags = "--max-total-tokens {context} --max-sequences 8 --max-batch-prefill-tokens 512"
    unset = "Leaving --cache-tokens out, with " * bool(options.cache_tokens)
    remedies = {
        unset + "--max-total-tokens {context}": lambda: replan(options=shrunk),
        unset + lean_flags: lambda: replan(options=lean),
    }
    if tower:
        remedies["--language-model-only"] = lambda: replan(tower=None)
    if hardware.is_gpu and (mode or not survey.quantized_values):
        remedies["--quantize int8"] = lambda: replan(surveyed(MODES["int8"]))
        remedies["--quantize int4"] = lambda: replan(surveyed(MODES["int4"]))
        remedies[f"--quantize int4 {lean_flags}"] = lambda: replan(surveyed(MODES["int4"]), lean)
    require_fit(memory, hardware, remedies)
    eight_bit = choose_activations(checkpoint, survey, hardware, options)
    return StartupPlan(
        checkpoint, blueprint, mode, survey, hardware, dtype, memory, eight_bit, vision, room
    )


def choose_activations(
    checkpoint: Checkpoint, survey: Survey, hardware: Hardware, options: EngineOptions
) -> EightBit:
    """A CPU gains nothing by 8 bits. Asked to, it rounds as a GPU would, which shows the cost."""
    stored = {kind for layouts in survey.layouts.values() for _, _, kind in layouts if kind}
    has_fp8 = (hardware.capability or 0) >= FP8_CAPABILITY
    if options.fp8_activations:
        if options.weight_only:
            raise StartupError("--fp8-activations and --weight-only contradict. Leave one out.")
        if hardware.is_gpu and not has_fp8:
            raise StartupError(
                f"--fp8-activations needs sm_{FP8_CAPABILITY} or newer, and {hardware.name} runs "
                f"as sm_{hardware.capability}. Leave it out."
            )
        if not stored:
            raise StartupError(
                f"--fp8-activations needs quantized weights, and {checkpoint.name} has none. Add "
                "--quantize fp8, or leave it out."
            )
        kinds = {Kind.FP8, *declared_kinds(checkpoint.quantization)}
        return EightBit(frozenset(stored & kinds), requantizes=True)
    if options.weight_only or not hardware.is_gpu:
        return EightBit()
    usable = {Kind.FP8, Kind.INT8} if has_fp8 else {Kind.INT8}
    return EightBit(frozenset(declared_kinds(checkpoint.quantization) & stored & usable))


def _plan_adapters(
    options: EngineOptions, survey: Survey, blueprint: Blueprint
) -> AdapterRoom | None:
    """Also refuses any of the given adapters that does not fit the model."""
    given = [open_adapter(source) for source in options.adapters.values()]
    slots = options.max_adapters
    if slots is None:
        slots = len(given) + _SPARE_ADAPTER_SLOTS if given else 0
    if not (slots or given):
        return None
    rank = options.max_adapter_rank or max((adapter.rank for adapter in given), default=1)
    rank = round_up(rank, RANK_MULTIPLE)
    room = AdapterRoom(max(slots, len(given)), rank, survey.adaptable, blueprint.naming)
    for adapter in given:
        room.fit(adapter)
    return room


def _economize(
    blueprint: Blueprint,
    survey: Survey,
    tower: TowerPlan | None,
    room: AdapterRoom | None,
    cpu: Hardware,
    dtype: torch.dtype,
    options: EngineOptions,
) -> tuple[torch.dtype, bool]:
    """The dtype, and whether to read experts on demand: the fastest that fits, or the smallest."""
    dtypes = [dtype] if options.dtype else [dtype, torch.bfloat16]
    choices = [(own, False) for own in dtypes]
    if survey.expert_values:
        choices += [(own, True) for own in dtypes]
    for own, on_demand in choices:
        if plan_memory(blueprint, survey, cpu, own, options, on_demand, tower, room).fits:
            if own != dtype:
                log.warning("float32 does not fit in memory, so using bfloat16, which is slower.")
            if on_demand:
                log.warning(
                    "The experts do not fit in memory at once, so each step reads those that it "
                    "needs from their files, which is far slower."
                )
            return own, on_demand
    return choices[-1]


def _check_lengths(blueprint: Blueprint, options: EngineOptions) -> None:
    total = options.max_total_tokens or 0
    if total > blueprint.context:
        raise StartupError(
            f"--max-total-tokens is {total}, but the model's config allows {blueprint.context} "
            "positions. Lower it, or leave it out."
        )
    if options.cache_tokens and options.cache_tokens < total:
        raise StartupError(
            f"--cache-tokens {options.cache_tokens} cannot hold one request of --max-total-tokens "
            f"{total}. Raise the first or lower the second."
        )


def _check_hints(survey: Survey) -> None:
    """Text Generation Inference needed these variables. Here the tensors decide."""
    details = sorted(survey.formats.get("gptq", ()))
    for variable, wording in (("GPTQ_BITS", "{}-bit,"), ("GPTQ_GROUPSIZE", "of {}")):
        hint = os.environ.get(variable, "").strip()
        agree = any(f" {wording.format(hint)} " in f" {detail} " for detail in details)
        if hint and details and not agree:
            log.warning(
                "%s is %s, but the tensors are %s. Going by the tensors.",
                variable,
                hint,
                " and ".join(details),
            )


def _choose_mode(wanted: str | None, survey: Survey, model: str) -> Mode | None:
    if wanted is None:
        return None
    stored = sorted(set(survey.formats) - {"unquantized"})
    if wanted in _PREPARED:
        if wanted not in stored:
            advice = (
                "Leave --quantize out." if stored else "Use --quantize int4 to quantize it at load."
            )
            raise StartupError(
                f"--quantize {wanted} needs a checkpoint that was prepared that way, but the "
                f"weights of {model} are {' and '.join(stored) or 'unquantized'}. {advice}"
            )
        return None
    mode = MODES.get(_ALIASES.get(wanted, wanted))
    if mode is None:
        known = ", ".join([*MODES, *_ALIASES, *_PREPARED])
        raise StartupError(f"--quantize is {wanted!r}. Give one of {known}.")
    if stored:
        log.warning("--quantize %s has no effect: the weights are %s already.", wanted, stored[0])
        return None
    if wanted in _ALIASES:
        log.info("--quantize %s means weight-only %s here.", wanted, mode.name)
    return mode


def choose_dtype(wanted: str | None, config: Config, hardware: Hardware) -> torch.dtype:
    if wanted is not None and wanted not in _DTYPES:
        raise StartupError(f"--dtype is {wanted!r}. Give one of {', '.join(_DTYPES)}.")
    if hardware.capability is None:
        return _DTYPES[wanted or "float32"]
    if wanted == "float32":
        raise StartupError(
            "--dtype float32 is for the CPU; the GPU kernels take 16-bit activations. Use "
            "--dtype float16 or bfloat16, or --device cpu."
        )
    stated = config.language_model.text("dtype", "torch_dtype", default="float16")
    name = wanted or config.text("dtype", "torch_dtype", default=stated)
    if name == "float16":
        return torch.float16
    if hardware.capability >= 80:
        return torch.bfloat16
    if wanted:
        raise StartupError(
            f"--dtype bfloat16 needs sm_80 or newer, and {hardware.name} runs as "
            f"sm_{hardware.capability}. Use --dtype float16."
        )
    log.warning("The model is %s, which sm_%d lacks; using float16.", name, hardware.capability)
    return torch.float16
