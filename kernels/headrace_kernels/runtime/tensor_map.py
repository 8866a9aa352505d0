"""Descriptions of tensors for Hopper's tensor memory accelerator (TMA)."""

from functools import lru_cache
from typing import Any

import torch

from headrace_kernels.runtime.errors import KernelError
from headrace_kernels.runtime.kernel import ByValue

Axes = tuple[tuple[int, int, int], ...]
"""Innermost first, each as (size, stride in elements, size of the box that one copy moves)."""


def tensor_map(tensor: torch.Tensor, axes: Axes, swizzled: bool) -> ByValue:
    """Whatever a box covers outside the tensor is read as zeros."""
    return _encode(tensor.data_ptr(), tensor.element_size(), axes, swizzled)


@lru_cache(maxsize=4096)
def _encode(address: int, element_bytes: int, axes: Axes, swizzled: bool) -> ByValue:
    from cuda.bindings import driver

    kinds: Any = driver.CUtensorMapDataType
    swizzles: Any = driver.CUtensorMapSwizzle
    status, encoded = driver.cuTensorMapEncodeTiled(
        {2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16, 4: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT32}[
            element_bytes
        ],
        len(axes),
        address,
        [driver.cuuint64_t(size) for size, _, _ in axes],
        [driver.cuuint64_t(stride * element_bytes) for _, stride, _ in axes[1:]],
        [driver.cuuint32_t(box) for _, _, box in axes],
        [driver.cuuint32_t(1)] * len(axes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise KernelError(f"The CUDA driver cannot describe a tensor as {axes}: {status.name}.")
    return ByValue(encoded.getPtr(), encoded)
