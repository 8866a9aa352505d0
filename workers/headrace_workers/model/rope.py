"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

import math
from dataclasses import dataclass

import torch

from headrace_workers.checkpoint.config import Config
from headrace_workers.errors import StartupError


@dataclass(frozen=True)
class Rope:
    frequencies: torch.Tensor  # float32 [head size / 2], in radians a position
    gain: float = 1.0
    reach: int = (
        0  # the context that the scaling is meant for, where that says more than the config
    )

    def table(self, positions: int) -> torch.Tensor:
        """float32 [position, head size / 2, (cos, sin)]."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=-1) * self.gain


def read_rope(config: Config, head_dim: int, context: int, usual_base: float) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5, `rope_parameters`."""
    # Model cards tell users to add `rope_scaling` by hand, so it outranks the other.
    scaling = Config(
        {**config.section("rope_parameters").values, **config.section("rope_scaling").values},
        config.origin,
    )
    stated = config.section("rope_scaling", "rope_parameters")
    kind = stated.text("rope_type", "type", default="default")
    base = scaling.number("rope_theta", default=config.number("rope_theta", default=usual_base))
    plain = 1.0 / base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)

    share = scaling.number(
        "partial_rotary_factor", default=config.number("partial_rotary_factor", default=1)
    )
    if share != 1:
        raise StartupError(
            f"{config.origin} sets partial_rotary_factor to {share}, but this family rotates whole "
            "heads. Check that model_type is right."
        )
    match kind:
        case "default" | "dynamic":  # dynamic scaling begins only past the model's own context
            return Rope(plain)
        case "linear":
            return Rope(plain / scaling.number("factor"))
        case "llama3":
            return _llama3(plain, scaling)
        case "yarn":
            return _yarn(plain, scaling, base, context)
    raise StartupError(
        f'{config.origin} asks for the RoPE kind "{kind}". Headrace knows default, linear, '
        "dynamic, llama3 and yarn. Use a copy of the model with one of those."
    )


def _llama3(plain: torch.Tensor, scaling: Config) -> Rope:
    """Slow pairs are slowed further, fast ones kept, and those between are blended."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.size("original_max_position_embeddings") * plain / (2 * math.pi)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return Rope(torch.lerp(plain / scaling.number("factor"), plain, kept))


def _yarn(plain: torch.Tensor, scaling: Config, base: float, context: int) -> Rope:
    """As llama3, but blended by the pair's index, and with sharper attention."""
    original: int = scaling.size("original_max_position_embeddings", default=context)
    factor: float = scaling.number("factor", default=context / original)

    def pair_making(turns: float) -> float:
        return len(plain) * math.log(original / (2 * math.pi * turns)) / math.log(base)

    first = pair_making(scaling.number("beta_fast", default=32))
    last = pair_making(scaling.number("beta_slow", default=1))
    if scaling.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, whole = (scaling.get(float, key, default=0.0) for key in ("mscale", "mscale_all_dim"))
    gain = sharpening(own) / sharpening(whole) if own and whole else sharpening(1)
    return Rope(
        torch.lerp(plain, plain / factor, slowed),
        scaling.number("attention_factor", default=gain),
        int(original * factor),
    )
