"""Dividing a device's free memory between weights, scratch and the cache."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from headrace_kernels.gemm.packing import packed_bytes
from headrace_kernels.recurrent.state import RING
from headrace_kernels.runtime import ceil_div
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.cache.specs import BLOCK_TOKENS, blocks_for
from headrace_workers.checkpoint.quantize import MODES
from headrace_workers.engine.images import KEPT_IMAGES
from headrace_workers.engine.interface import MAX_DRAFTS, EngineOptions, Limits
from headrace_workers.errors import StartupError
from headrace_workers.model.adapters import AdapterRoom
from headrace_workers.model.interface import Blueprint
from headrace_workers.model.survey import Survey
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.vision import TowerPlan

USABLE_SHARE = 0.95  # of the memory that weights and scratch leave, for the cache

_GB = 10**9
_GPU_RESERVE = _GB  # cuBLAS, CUDA graphs, loaded kernels and the allocator's waste
_CPU_CACHE = 2 * _GB  # a CPU's memory is shared with everything else, so take no more unasked
_LEAST_CONTEXT = 256
_SNAPSHOTS_A_SEQUENCE = 3  # where it leaves a cached prompt, where its own ends, and its answer


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    layout: CacheLayout
    cache_dtype: torch.dtype
    cache_blocks: int
    weight_bytes: int
    scratch_bytes: int
    cache_bytes: int
    free_bytes: int
    experts_on_demand: bool = False  # a CPU reads them from their files at each use
    adapter_bytes: int = 0  # of the weights, those of the slots for adapters

    @property
    def cache_tokens(self) -> int:
        return self.layout.tokens_in(self.cache_blocks)

    @property
    def fits(self) -> bool:
        return self.weight_bytes + self.scratch_bytes + self.cache_bytes <= self.free_bytes

    def within(self, ranks: Sequence["MemoryPlan"]) -> "MemoryPlan":
        """With no more blocks and no longer a context than any of the ranks has."""
        blocks = min(other.cache_blocks for other in ranks)
        context = min(other.limits.max_total_tokens for other in ranks)
        return replace(
            self,
            limits=replace(self.limits, max_total_tokens=context),
            cache_blocks=blocks,
            cache_bytes=blocks * self.layout.block_bytes,
        )

    def __str__(self) -> str:
        total = self.weight_bytes + self.cache_bytes + self.scratch_bytes
        states = ""
        if self.layout.state_blocks:
            state_bytes = self.layout.state_blocks * self.layout.block_bytes
            states = f", less {state_bytes / 1e6:,.1f} MB for each further sequence's state"
        slots = f" ({gigabytes(self.adapter_bytes)} for adapters)" if self.adapter_bytes else ""
        return (
            f"weights {gigabytes(self.weight_bytes)}{slots} + cache {gigabytes(self.cache_bytes)} "
            f"({self.cache_tokens:,} tokens{states}) + scratch "
            f"{gigabytes(self.scratch_bytes)} = {gigabytes(total)}, "
            f"of {gigabytes(self.free_bytes)} free"
        )


def gigabytes(count: int) -> str:
    return f"{count / _GB:.2f} GB"


def plan_memory(
    model: Blueprint,
    survey: Survey,
    hardware: Hardware,
    dtype: torch.dtype,
    options: EngineOptions,
    experts_on_demand: bool = False,
    tower: TowerPlan | None = None,
    adapters: AdapterRoom | None = None,
) -> MemoryPlan:
    """The largest plan that fits, or if none does, the smallest that the options allow."""
    roomy = hardware.free_bytes > 40 * _GB
    slots = options.max_sequences or (32 if not hardware.is_gpu else 256 if roomy else 64)
    step = options.step_tokens or (256 if not hardware.is_gpu else 8192 if roomy else 2048)
    weights = survey.weight_bytes(dtype, packed=hardware.is_gpu)
    if experts_on_demand:  # expanding one goes through a few copies in float32
        weights += 16 * survey.largest_expert - survey.expert_values * dtype.itemsize
    if model.draft_head and hardware.is_gpu:  # its copy of the output head
        rough, tokens = MODES["int4"], ceil_div(model.vocab, model.shard.size)
        weights += packed_bytes(rough.kind, tokens, model.width, rough.groups(model.width))
    cache_dtype = torch.float8_e4m3fn if options.fp8_cache else dtype
    adapter_bytes = adapters.values * dtype.itemsize if adapters else 0
    weights += adapter_bytes
    layout = CacheLayout.of(model.caches, cache_dtype.itemsize)
    recurrent = layout.state_blocks > 0
    drafts = 0 if not options.speculate else RING - 1 if recurrent else MAX_DRAFTS
    limits = Limits(
        0, slots, step, model.vocab, recurrent, model.long_from, drafts, bool(model.draft_head)
    )
    # A mixture of experts does less work for each row, so it waits on launches in larger steps too.
    # Padding to a larger graph costs it little, since padded rows reach no expert.
    if survey.expert_values and step > limits.graph_rows:
        limits = replace(limits, graph_rows=1024)
    if tower:
        weights += tower.values * dtype.itemsize
        whole = tower.processor.max_tokens if model.sees_whole_images else 0
        limits = replace(limits, has_image_axes=model.has_image_axes, whole_image_tokens=whole)
    rows = limits.step_rows

    # Activations and the weights dequantized for cuBLAS count twice: CUDA graphs keep their own.
    row_bytes = 8 * model.width + 2 * survey.widest_row * dtype.itemsize
    scratch = rows * row_bytes
    if tower:  # it runs before the model does, and its results are kept
        embeddings = (KEPT_IMAGES * tower.processor.max_tokens + rows) * model.width
        scratch = max(scratch, tower.scratch_values * dtype.itemsize) + embeddings * dtype.itemsize
    scratch += limits.graph_rows * row_bytes
    scratch += (3 * limits.decode_rows + 2 * slots) * model.vocab * 4  # logits and sampler state
    if hardware.is_gpu:
        scratch += 2 * survey.largest_quantized * dtype.itemsize + _GPU_RESERVE

    def bytes_to_run(tokens: int) -> int:
        cache = layout.blocks_to_run(tokens, rows) * layout.block_bytes
        return cache + tokens * model.position_bytes

    longest = options.max_total_tokens or model.context
    if options.cache_tokens:
        blocks = layout.blocks_to_keep(options.cache_tokens)
        longest = min(longest, blocks_for(options.cache_tokens) * BLOCK_TOKENS)
    else:
        room = int(USABLE_SHARE * (hardware.free_bytes - weights - scratch))
        if not hardware.is_gpu:
            room = min(room, _CPU_CACHE)
        shortest = options.max_total_tokens or min(longest, _LEAST_CONTEXT)
        longest = max(shortest, bisect(range(1, longest + 1), room, key=bytes_to_run))
        room -= longest * model.position_bytes
        useful = layout.blocks_to_keep(longest) + _SNAPSHOTS_A_SEQUENCE * layout.state_blocks
        least = layout.blocks_to_run(shortest, rows)
        blocks = max(min(room // layout.block_bytes, slots * useful), least)

    lengths = range(1, longest + 1)
    context = bisect(lengths, blocks, key=lambda tokens: layout.blocks_to_run(tokens, rows))
    scratch += context * model.position_bytes
    cache_bytes = blocks * layout.block_bytes
    return MemoryPlan(
        replace(limits, max_total_tokens=context, adapter_slots=adapters.slots if adapters else 0),
        layout,
        cache_dtype,
        blocks,
        weights,
        scratch,
        cache_bytes,
        hardware.free_bytes,
        experts_on_demand,
        adapter_bytes,
    )


def require_fit(
    plan: MemoryPlan, hardware: Hardware, remedies: dict[str, Callable[[], MemoryPlan]]
) -> None:
    """`remedies` are flags, each with the plan that it leads to. Only one that fits is advised."""
    if plan.fits:
        return
    for flags, replan in remedies.items():
        other = replan()
        if other.fits:
            advice = f"{flags.format(context=other.limits.max_total_tokens)} would fit."
            break
    else:
        advice = "No setting fits: free some memory, or use a smaller model or a larger device."
        if hardware.is_gpu:
            advice += " --tensor-parallel-size splits a model over several."
    raise StartupError(f"Out of memory on {hardware.name}: it needs {plan}. {advice}")
