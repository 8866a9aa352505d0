"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

import math
from dataclasses import dataclass, field

import torch

from headrace_kernels.attention.rotate import Rotary
from headrace_workers.checkpoint.config import Config
from headrace_workers.errors import StartupError


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: torch.Tensor  # float32, one for each pair that turns, in radians a position
    gain: float = 1.0
    reach: int = 0  # the context that the scaling is meant for, if that says more than the config
    span: int | None = (
        None  # the distance between a pair's values, if more than the pairs that turn
    )
    score_gain: float = 1.0  # YaRN's for whole scores, which only latent attention applies
    query_growth: tuple[float, int] | None = None  # (b, n): by 1 + b ln(1 + position // n)
    long_from: int | None = None  # longrope: the length from which a sequence uses the next
    long_frequencies: torch.Tensor | None = None
    axis_pairs: tuple[int, int] = (0, 0)  # that follow an image's rows, and its columns
    _made: dict[tuple[int, torch.device], Rotary] = field(default_factory=dict, init=False)

    @property
    def position_bytes(self) -> int:
        """What its table takes for each token of the context."""
        return 2 * self.frequencies.nbytes

    def rotary(self, context: int, device: torch.device) -> Rotary:
        """All the layers that ask share one."""
        if (context, device) not in self._made:
            self._made[context, device] = self._rotary(torch.arange(context, device=device))
        return self._made[context, device]

    def _rotary(self, positions: torch.Tensor) -> Rotary:
        """With longrope, a long sequence's rows of the table start at `long_from`."""
        angles = positions[:, None] * self.frequencies.to(positions.device)
        if self.long_frequencies is not None:
            long_angles = positions[:, None] * self.long_frequencies.to(positions.device)
            angles = torch.cat([angles[: self.long_from], long_angles])
        table = torch.stack([angles.cos(), angles.sin()], dim=-1).mul_(self.gain)
        query_scales = None
        if self.query_growth:
            beta, period = self.query_growth
            query_scales = 1 + beta * (positions // period).log1p()
        return Rotary(table, self.span or len(self.frequencies), query_scales, self.axis_pairs)


def read_rope(
    config: Config, head_dim: int, context: int, usual_base: float, usual_share: float | None = None
) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5, `rope_parameters`.

    Only a family that gives a `usual_share` may rotate less than the whole of a head.
    """
    # Model cards tell users to add `rope_scaling` by hand, so it outranks the other.
    scaling = Config(
        {**config.section("rope_parameters").values, **config.section("rope_scaling").values},
        config.origin,
    )
    stated = config.section("rope_scaling", "rope_parameters")
    kind = stated.text("rope_type", "type", default="default")
    base = scaling.number("rope_theta", default=config.number("rope_theta", default=usual_base))
    share = config.number("partial_rotary_factor", default=usual_share or 1)
    share = scaling.number("partial_rotary_factor", default=share)
    if kind == "proportional":  # pairs and frequencies are the whole head's, but only some turn
        turning = _frequencies(base, head_dim)[: int(share * head_dim / 2)]
        return Rope(turning / scaling.number("factor", default=1.0), span=head_dim // 2)
    if usual_share is None and share != 1:
        raise StartupError(
            f"{config.origin} sets partial_rotary_factor to {share}, but this family rotates whole "
            "heads. Check that model_type is right."
        )
    rotated = int(head_dim * share)
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise config.error(
            f'"partial_rotary_factor" is {share}, which is no whole number of the {head_dim // 2} '
            "pairs in a head"
        )
    plain = _frequencies(base, rotated)
    match kind:
        case "default" | "dynamic":  # dynamic scaling begins only past the model's own context
            return Rope(plain)
        case "linear":
            return Rope(plain / scaling.number("factor"))
        case "divided":  # GGUF keeps what llama3's scaling comes to
            return Rope(_divided(plain, scaling, "divisors"))
        case "llama3":
            return _llama3(plain, scaling)
        case "longrope" | "su":
            return _longrope(plain, scaling, config, context)
        case "yarn":
            return _yarn(plain, scaling, base, context)
    raise StartupError(
        f'{config.origin} asks for the RoPE kind "{kind}". Headrace knows default, linear, '
        "dynamic, llama3, yarn, longrope and proportional. Use a copy of the model with one of "
        "those."
    )


def _frequencies(base: float, rotated: int) -> torch.Tensor:
    frequencies: torch.Tensor = 1.0 / base ** (torch.arange(0, rotated, 2).float() / rotated)
    return frequencies


def _divided(plain: torch.Tensor, scaling: Config, key: str) -> torch.Tensor:
    divisors: list[float] = scaling.get(list[float], key)
    if len(divisors) != len(plain):
        raise scaling.error(f'"{key}" has {len(divisors)} numbers for {len(plain)} pairs')
    return plain / torch.tensor(divisors)


def _longrope(plain: torch.Tensor, scaling: Config, config: Config, context: int) -> Rope:
    """Each pair has two divisors: for sequences within the original context, and for the others."""
    key = "original_max_position_embeddings"
    original: int = config.size(key, default=scaling.size(key, default=context))
    factor: float = scaling.number("factor", default=context / original)

    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return Rope(
        _divided(plain, scaling, "short_factor"),
        scaling.number("attention_factor", default=gain),
        long_from=original + 1,
        long_frequencies=_divided(plain, scaling, "long_factor"),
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
        score_gain=sharpening(whole) ** 2,
    )
