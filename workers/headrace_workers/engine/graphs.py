"""Forward passes as CUDA graphs, since a launch from Python costs more than a small kernel."""

from collections.abc import Callable
from dataclasses import replace

import torch

from headrace_workers.engine.interface import Limits
from headrace_workers.engine.staging import FEWEST_SHARING, Shape

_DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MIXED_ROWS = (32, 64, 128, 192, 256, 384, 512)  # larger steps outlast their launches
MOST_ROWS = 512


def shapes_for(limits: Limits) -> list[Shape]:
    """Of each sort, the sizes up to the first that holds the largest step possible."""

    def up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
        return sizes[: sum(size < most for size in sizes) + 1]

    slots = limits.max_sequences
    shapes = [Shape(n, n, False) for n in up_to(_DECODE_ROWS, min(slots, limits.step_tokens))]
    shapes += [Shape(n, min(n, slots), True) for n in up_to(_MIXED_ROWS, limits.step_tokens)]
    sharing = [replace(s, has_common=True) for s in shapes if s.most_singles >= FEWEST_SHARING]
    return sorted(shapes + sharing, key=lambda shape: shape.rows)


class Graphs:
    """They share one pool of memory, so a result must be used before the next replay."""

    def __init__(self) -> None:
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, shape: Shape, forward: Callable[[Shape], torch.Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward(shape)  # compiles kernels and allocates workspaces, which a capture must not
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._captured[shape] = graph, forward(shape)
            finally:
                graph.capture_end()

    def holding(self, shape: Shape) -> Shape | None:
        """The smallest captured shape into which a step can be padded."""
        sort = shape.has_spans, shape.has_common
        fitting = (
            s
            for s in self._captured
            if s.rows >= shape.rows and (s.has_spans, s.has_common) == sort
        )
        return min(fitting, key=lambda s: s.rows, default=None)

    def replay(self, shape: Shape) -> torch.Tensor:
        graph, hidden = self._captured[shape]
        graph.replay()
        return hidden
