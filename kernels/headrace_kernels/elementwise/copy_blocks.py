"""Copying blocks of the cache, to save a recurrent state or to restore one."""

import torch

from headrace_kernels import runtime
from headrace_kernels.runtime import ceil_div, require


def copy_blocks(pool: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> None:
    """`pool` is [planes, blocks, values]. No block may be both a source and a target."""
    gpu = runtime.gpu_of(pool)
    if gpu is None:
        copy_blocks_reference(pool, sources, targets)
        return

    planes, blocks, values = pool.shape
    require(pool, pool.dtype, planes, blocks, values)
    require(targets, torch.int32, len(sources))
    vectors = values * pool.itemsize // 16
    grid = (len(sources), planes, ceil_div(vectors, 256 * 4))
    gpu.kernel("copy_blocks", torch.float16).launch(
        grid,
        256,
        pool=pool,
        sources=sources,
        targets=targets,
        pool_blocks=blocks,
        slice_vectors=vectors,
    )


def copy_blocks_reference(pool: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> None:
    pool[:, targets] = pool[:, sources]
