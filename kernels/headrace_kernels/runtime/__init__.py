"""Compiling kernels, and launching them."""

from headrace_kernels.runtime.gpu import Gpu, gpu_of
from headrace_kernels.runtime.shapes import ceil_div, require, round_up

__all__ = ["Gpu", "ceil_div", "gpu_of", "require", "round_up"]
