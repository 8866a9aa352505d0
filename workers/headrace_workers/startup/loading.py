"""From a folder to a warm engine. Whatever is cheap to check is checked first."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from headrace_kernels.elementwise.activation import activate, activate_reference
from headrace_kernels.runtime.errors import KernelError
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.engine.adapter_slots import DeviceSlots
from headrace_workers.engine.arrangement import StepShape
from headrace_workers.engine.core import BatchingEngine
from headrace_workers.engine.graphs import Graphs, graph_shapes
from headrace_workers.engine.interface import (
    AdapterSlots,
    EngineOptions,
    Limits,
    LoadedEngine,
    Request,
)
from headrace_workers.engine.longrope import LongropeEngine
from headrace_workers.engine.plan import Runner
from headrace_workers.engine.runner import ModelRunner
from headrace_workers.errors import StartupError
from headrace_workers.images.interface import NoImages, PlacedImage
from headrace_workers.model.interface import Model, VisionTower
from headrace_workers.model.shard import WHOLE
from headrace_workers.model.weights import Loader
from headrace_workers.ranks.group import Ranks
from headrace_workers.ranks.mirror import LeadingRunner, LeadingSlots, follow_steps
from headrace_workers.startup.agreement import agree_on_plan
from headrace_workers.startup.hardware import Hardware, find_hardware
from headrace_workers.startup.memory import gigabytes
from headrace_workers.startup.phases import Phases
from headrace_workers.startup.planning import StartupPlan, make_plan, read_blueprint
from headrace_workers.startup.vision import TOWER_NAMING, TowerPlan

if TYPE_CHECKING:
    from headrace_workers.images.processors import Processor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    """One process's share of a model, warm. Without other ranks, that is all of it."""

    plan: StartupPlan
    runner: ModelRunner
    slots: DeviceSlots | None
    devices: list[str]  # of all the ranks, in words
    weight_bytes: int  # of all the ranks


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    phases: Phases | None = None,
    ranks: Ranks | None = None,
) -> LoadedEngine:
    """With `ranks`, this is rank 0, and the others call `load_rank` meanwhile."""
    loaded = load_rank(checkpoint, options, phases or Phases(), ranks)
    plan, memory = loaded.plan, loaded.plan.memory
    runner: Runner = loaded.runner
    slots: AdapterSlots | None = loaded.slots
    if ranks:
        runner = LeadingRunner(runner, ranks.steps)
        slots = LeadingSlots(slots, ranks.adapters) if slots else None
    engine = LongropeEngine if memory.limits.long_from else BatchingEngine
    return LoadedEngine(
        engine(runner, memory.limits, memory.layout, memory.cache_blocks),
        ", ".join(loaded.devices),
        str(plan.dtype).removeprefix("torch."),
        loaded.weight_bytes,
        plan.fingerprint,
        plan.vision.processor if isinstance(plan.vision, TowerPlan) else plan.vision,
        slots,
        options.adapters,
    )


def load_rank(
    checkpoint: Checkpoint, options: EngineOptions, phases: Phases, ranks: Ranks | None
) -> LoadedRank:
    plan = _plan(checkpoint, options, phases, ranks)
    hardware, memory = plan.hardware, plan.memory
    room = plan.adapter_room
    slots = DeviceSlots(room, hardware.device, plan.dtype) if room else None
    with phases("test kernel"):
        run_test_kernel(hardware)
    with _explaining_memory(plan):
        with (
            phases("weights", total=plan.survey.linear_values) as show,
            _deadline(ranks, "loading one layer") as renew,
        ):

            def advance(values: int) -> None:
                show(values)
                renew()

            loader = Loader(
                plan.checkpoint,
                plan.blueprint.naming,
                plan.mode,
                hardware.device,
                plan.dtype,
                advance,
                memory.experts_on_demand,
                plan.eight_bit,
                slots.stack_for if slots else None,
            )
            model = plan.blueprint.build(loader, memory.limits.max_total_tokens)
        tower = _load_tower(plan, phases)
        weight_bytes = memory.weight_bytes
        if hardware.is_gpu:
            weight_bytes, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            log.info(
                "The weights take %s (%s at the peak).", gigabytes(weight_bytes), gigabytes(peak)
            )
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()  # experts' pinned memory; torch 2.11 has no public call
        devices = [f"{hardware.device} ({hardware.name})" if hardware.is_gpu else "cpu"]
        if ranks:
            with phases("other ranks"):
                devices = ranks.steps.gather(devices[0])
                weight_bytes = sum(ranks.steps.gather(weight_bytes))
        runner = _warm_runner(plan, model, tower, phases, ranks)
    return LoadedRank(plan, runner, slots, devices, weight_bytes)


def _plan(
    checkpoint: Checkpoint, options: EngineOptions, phases: Phases, ranks: Ranks | None = None
) -> StartupPlan:
    with phases("architecture"):
        blueprint = read_blueprint(checkpoint.config, ranks.shard if ranks else WHOLE)
        hardware = ranks.hardware if ranks else find_hardware(options.device)
    if checkpoint.needs_download:
        with phases("download"):
            checkpoint.fetch_weights()
    with phases("tensor headers"):
        tensors = checkpoint.tensors
    with phases("memory plan"):
        plan = make_plan(checkpoint, tensors, blueprint, hardware, options)
        if ranks:
            drafting = ranks.steps.gather(bool(plan.blueprint.draft_head))
            if plan.blueprint.draft_head and not all(drafting):
                log.warning("Drafting by lookup alone, as rank %d must.", drafting.index(False))
                plain = replace(blueprint, with_draft_head=None)
                plan = make_plan(checkpoint, tensors, plain, hardware, options)
            plan = agree_on_plan(plan, ranks.steps)
    log.info("Running on %s in %s, with %s.", plan.hardware.name, plan.dtype, blueprint.runs_on)
    if str(plan.eight_bit):
        log.info("Activations are %s.", plan.eight_bit)
    if plan.vision != NoImages():
        log.info("Images: %s.", plan.vision)
    log.info("Memory%s: %s.", " of rank 0" if ranks else "", plan.memory)
    return plan


def _deadline(ranks: Ranks | None, task: str) -> AbstractContextManager[Callable[[], None]]:
    """A rank that hung at start would keep the others, and their GPUs, waiting for ever."""
    return ranks.watch.deadline(task) if ranks else nullcontext(lambda: None)


def _load_tower(plan: StartupPlan, phases: Phases) -> VisionTower | None:
    if not isinstance(plan.vision, TowerPlan):
        return None
    with phases("vision tower") as advance:
        device = plan.hardware.device
        return plan.vision.build(
            Loader(plan.checkpoint, TOWER_NAMING, None, device, plan.dtype, advance)
        )


def run_test_kernel(hardware: Hardware) -> None:
    """Compiles, loads and launches one kernel, so that a broken toolchain shows before loading."""
    if not hardware.is_gpu:
        return
    x = torch.linspace(-4, 4, 512, dtype=torch.float16, device=hardware.device).view(2, -1)
    try:
        found = activate(x, "silu", gated=True)
    except KernelError as error:
        raise StartupError(
            f"{error}\nRun `headrace doctor` to see the versions involved."
        ) from error
    if not torch.allclose(found, activate_reference(x, "silu", gated=True), rtol=0.01, atol=0.01):
        raise StartupError(
            f"A test kernel gave wrong numbers on {hardware.name}. Try another card or --device "
            "cpu, and report this with the output of `headrace doctor`."
        )


def _warm_runner(
    plan: StartupPlan, model: Model, tower: VisionTower | None, phases: Phases, ranks: Ranks | None
) -> ModelRunner:
    """Ranks have equal limits, so they capture the same graphs in the same order."""
    limits, layout, blocks = plan.memory.limits, plan.memory.layout, plan.memory.cache_blocks
    shapes = graph_shapes(limits) if plan.hardware.is_gpu and plan.blueprint.replayable else []
    captures = bool(shapes) and (ranks is None or ranks.capturable)
    with phases("warm-up", total=len(shapes)) as advance:
        dtype = plan.memory.cache_dtype
        pool_shape = (layout.planes, blocks, layout.slice_bytes // dtype.itemsize)
        pool = torch.empty(pool_shape, dtype=dtype, device=plan.hardware.device)
        runner = ModelRunner(model, layout, pool, limits, Graphs() if captures else None, tower)
        if shapes:
            runner.compile_for([StepShape(limits.step_tokens, 1, has_prefill=True), *shapes])
        for shape in reversed(shapes):  # the largest first, so that the rest reuse its memory
            with _deadline(ranks, "capturing a graph"):
                runner.capture(shape)
            advance(1)

        if ranks is None:
            _run_trial(plan, runner)
        elif ranks.shard.rank:
            follow_steps(runner, ranks.steps)
        else:
            leading = LeadingRunner(runner, ranks.steps)
            with _deadline(ranks, "the first step"):
                _run_trial(plan, leading)
                leading.dismiss()
    return runner


def _run_trial(plan: StartupPlan, runner: Runner) -> None:
    """On a GPU, the largest step proves the memory plan. Its engine is thrown away after."""
    limits = plan.memory.limits
    trial = BatchingEngine(runner, limits, plan.memory.layout, plan.memory.cache_blocks)
    for request in trial_requests(limits, limits.step_tokens if plan.hardware.is_gpu else 4):
        trial.add(request)
    if isinstance(plan.vision, TowerPlan) and plan.hardware.is_gpu:
        for request in image_trial(plan.vision.processor, limits):
            trial.add(request)
    while trial.busy:
        if any(output.finish == "error" for output in trial.step()):
            raise _not_finite(plan)


def trial_requests(limits: Limits, tokens: int) -> Iterator[Request]:
    """Prompts that share no prefix, and fill a step of `tokens` if any requests can."""
    longest, choose = max(limits.max_total_tokens - 1, 1), random.Random(0).choices
    for start in range(0, tokens, longest)[: limits.max_sequences]:
        prompt = choose(range(limits.vocab_size), k=min(longest, tokens - start))
        room = limits.max_total_tokens - len(prompt)
        yield Request(f"warm-up-{start}", prompt, min(2, room), logprobs=1)


def image_trial(processor: "Processor", limits: Limits) -> Iterator[Request]:
    """A prompt of the largest image, if the context holds one."""
    pixels = processor.largest()
    if pixels.tokens + 2 <= limits.max_total_tokens:
        image = PlacedImage(pixels, range(pixels.tokens))
        yield Request("warm-up-image", [processor.token] * pixels.tokens + [0], 1, images=(image,))


def _not_finite(plan: StartupPlan) -> StartupError:
    advice = "Check the weights for NaN, or download them again."
    if plan.dtype == torch.float16:
        wider = "Try --dtype bfloat16, whose range is wider"
        if (plan.hardware.capability or 80) < 80:
            wider = (
                f"{plan.hardware.name} has no wider type: use a card of sm_80 or newer, which has "
                "bfloat16, or --device cpu"
            )
        advice = f"{wider}. If that fails too, download the weights again."
    return StartupError(f"The model's logits are not finite in {plan.dtype}. {advice}")


@contextmanager
def _explaining_memory(plan: StartupPlan) -> Iterator[None]:
    """Only torch's own out-of-memory error is called that. Any other keeps its words."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        first_sentences = ". ".join(str(error).split(". ")[:3])
        half = plan.memory.cache_tokens // 2
        raise StartupError(
            f"Out of memory on {plan.hardware.name}, although the plan was {plan.memory}. "
            f"{first_sentences}. If another process shares the card, try --cache-tokens {half} "
            f"--max-total-tokens {min(half, plan.memory.limits.max_total_tokens)}."
        ) from error
