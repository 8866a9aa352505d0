"""Forward passes as CUDA graphs, since a launch from Python costs more than a small kernel."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from headrace_kernels.attention.hints import MIN_SHARING_DECODES
from headrace_workers.engine.arrangement import StepShape
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import DECODE_ROWS

_MIXED_ROWS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024)


def graph_shapes(limits: Limits) -> list[StepShape]:
    """The shapes to capture, smallest first. Those that no step could need are left out."""

    def needed(sizes: tuple[int, ...], max_rows: int) -> tuple[int, ...]:
        too_small = sum(size < max_rows for size in sizes)
        return sizes[: too_small + 1]

    slots, tokens = limits.max_sequences, limits.step_tokens
    # Only a delta net has other kernels for drafts.
    apart = limits.recurrent and limits.max_drafts
    plain = needed(DECODE_ROWS, min(slots if apart else limits.decode_rows, tokens))
    drafting = needed(DECODE_ROWS, min(limits.decode_rows, tokens))[1:] if apart else ()
    mixed_rows = min(tokens, limits.graph_rows)
    shapes = [StepShape(n, n, False) for n in plain]
    shapes += [StepShape(n, n, False, has_drafts=True) for n in drafting]
    shapes += [StepShape(n, min(n, slots), True) for n in needed(_MIXED_ROWS, mixed_rows)]
    shapes += [
        replace(shape, has_shared_prefix=True)
        for shape in shapes
        if shape.max_decodes >= MIN_SHARING_DECODES
    ]
    if limits.adapter_slots:
        shapes += [replace(shape, has_adapters=True) for shape in shapes]
    return sorted(shapes, key=lambda shape: shape.rows)


def padded_shape(shape: StepShape, captured: Iterable[StepShape]) -> StepShape | None:
    """The smallest captured shape into which a step can be padded."""
    fitting = (
        other
        for other in captured
        if other.rows >= shape.rows
        and other.has_prefill == shape.has_prefill
        and other.has_shared_prefix == shape.has_shared_prefix
        and other.has_drafts == shape.has_drafts
        and other.has_adapters == shape.has_adapters
    )
    return min(fitting, key=lambda other: other.rows, default=None)


class Graphs:
    """They share one pool of memory, so a result must be used before the next replay."""

    def __init__(self) -> None:
        self.captured: dict[StepShape, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, shape: StepShape, forward: Callable[[StepShape], torch.Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward(shape)  # compiles kernels and allocates workspaces, which a capture must not
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self.captured[shape] = graph, forward(shape)
            finally:
                graph.capture_end()

    def replay(self, shape: StepShape) -> torch.Tensor:
        graph, hidden = self.captured[shape]
        graph.replay()
        return hidden
