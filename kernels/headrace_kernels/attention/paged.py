"""A layer's paged KV cache. `paged.cuh` is the other half."""

from dataclasses import dataclass

import torch

from headrace_kernels.elementwise.quantize_rows import FP8
from headrace_kernels.runtime import require, round_up

BLOCK_TOKENS = 16
MAX_HEAD_DIM = 576


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int
    latent: int = 0  # if not 0, there is one KV head, and a value is this much of its key's end

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, 32)

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def padded_value_dim(self) -> int:
        return self.latent or self.padded_dim

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """A layer's cache is a tensor of these, which need not be next to each other."""
        return (self.kv, 1 if self.latent else 2, BLOCK_TOKENS, self.padded_dim)


def cache_constants(cache: torch.Tensor, heads: Heads, half: torch.dtype) -> dict[str, int]:
    """Checks a layer's cache, and describes it for `paged.cuh`."""
    require(
        cache, FP8 if cache.dtype == FP8 else half, len(cache), *heads.block_shape, strided=True
    )
    return {
        "HEADS": heads.queries,
        "KV_HEADS": heads.kv,
        "HEAD_DIM": heads.dim,
        "LATENT": heads.latent,
        "BLOCK_STRIDE": cache.stride(0),
        **({"FP8_CACHE": True} if cache.dtype == FP8 else {}),
    }


def to_cached(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch would make NaN of what is too large for FP8."""
    largest = torch.finfo(FP8).max
    return (values.clamp(-largest, largest) if dtype == FP8 else values).to(dtype)
