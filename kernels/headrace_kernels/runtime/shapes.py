"""Arithmetic on sizes, and checks of tensors' shapes."""

import torch


def ceil_div(items: int, divisor: int) -> int:
    return -(-items // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def require(
    tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int, strided: bool = False
) -> None:
    """Kernels index raw memory, so a wrong tensor must stop here.

    It must be contiguous. If `strided`, there may be gaps along its first axis.
    """
    if tensor is None:
        return
    contiguous = tensor.is_contiguous() or (strided and tensor[0].is_contiguous())
    if tensor.dtype != dtype or tensor.shape != shape or not contiguous:
        raise ValueError(
            f"expected contiguous {dtype} {list(shape)}, "
            f"found {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}"
        )
