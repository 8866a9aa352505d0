"""Choosing tokens: bias, penalties, mask, temperature, min_p, top_k, top_p, then a draw."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from headrace_kernels import runtime
from headrace_kernels.runtime import Gpu, require
from headrace_kernels.runtime.arrivals import arrivals

_DRAW = struct.Struct("<10i2I6f4i")
DRAW_WORDS = _DRAW.size // 4
END_TOKENS = 4
REJECTED = -2  # in place of a draw that followed a wrong draft


class Draw(NamedTuple):
    """How to sample one row. The noise is a function of the key and the position alone."""

    position: int = 0
    mask_start: int = 0
    mask_words: int = 0  # 0: no mask. Tokens beyond its end are not allowed.
    row: int = 0  # how many of its slot's drafts come before it
    rows: int = 1  # that its slot draws, which are neighbours
    lags: bool = False  # the position lacks the drafts that its slot last accepted
    slot: int = 0  # its row of the SamplerState
    top_k: int = 0
    penalized: bool = False
    biased: bool = False
    key_low: int = 0
    key_high: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    end_tokens: tuple[int, ...] = ()  # no draft is accepted after one of the first END_TOKENS

    def pack(self) -> bytes:
        return _DRAW.pack(*self[:-1], *(*self.end_tokens, *[-1] * END_TOKENS)[:END_TOKENS])

    @classmethod
    def unpack_all(cls, words: torch.Tensor) -> Iterator["Draw"]:
        for fields in _DRAW.iter_unpack(words.cpu().numpy().tobytes()):
            yield cls._make((*fields[:-END_TOKENS], fields[-END_TOKENS:]))


@dataclass(frozen=True)
class SamplerState:
    """What each running sequence keeps on the device, in the row numbered by its slot."""

    runs: torch.Tensor  # int32 [slots, 1 + the most drafts]: the token last drawn, then drafts
    accepted: torch.Tensor  # int32 [slots]: how many drafts that draw accepted
    seen: torch.Tensor  # int32 [slots, vocab]: 2 x the times generated, + 1 if in the prompt
    biases: torch.Tensor  # float32 [slots, vocab]


def sample(
    logits: torch.Tensor, draws: torch.Tensor, state: SamplerState, masks: torch.Tensor
) -> torch.Tensor:
    """A token for each row, REJECTED, or -1 for logits that are not numbers. Spoils `logits`."""
    gpu = runtime.gpu_of(logits)
    if gpu is None:
        return sample_reference(logits, draws, state, masks)
    chosen = draws.new_empty(len(logits))
    _launch(gpu, chosen, logits, draws, state, masks)
    return chosen


def sample_drafts(logits: torch.Tensor, draws: torch.Tensor, state: SamplerState) -> None:
    """Each token becomes the draft after its row. The noise is that of the draw which checks it."""
    gpu = runtime.gpu_of(logits)
    if gpu is None:
        sample_drafts_reference(logits, draws, state)
    else:
        _launch(gpu, None, logits, draws, state, None)


def _launch(
    gpu: Gpu,
    chosen: torch.Tensor | None,
    logits: torch.Tensor,
    draws: torch.Tensor,
    state: SamplerState,
    masks: torch.Tensor | None,
) -> None:
    rows, (slots, vocab) = len(logits), state.seen.shape
    require(logits, torch.float32, rows, vocab)
    require(draws, torch.int32, rows * DRAW_WORDS)
    gpu.kernel("sample", torch.float16, VOCAB=vocab, RUN=state.runs.shape[1]).launch(
        (rows, 1, 1),
        1024,
        chosen=chosen,
        runs=state.runs,
        accepted=state.accepted,
        arrivals=arrivals(logits.device, slots),
        all_logits=logits,
        draws=draws,
        all_seen=state.seen,
        all_biases=state.biases,
        masks=masks,
    )


def sample_reference(
    logits: torch.Tensor, draws: torch.Tensor, state: SamplerState, masks: torch.Tensor
) -> torch.Tensor:
    chosen: list[int] = []
    for row, draw in zip(logits, _caught_up(draws, state), strict=True):
        run = state.runs[draw.slot]
        if draw.row and (chosen[-1] != run[draw.row] or chosen[-1] in draw.end_tokens):
            chosen.append(REJECTED)
            continue
        token = _choose(_adjusted(row, draw, state, masks), draw)
        run[0], state.accepted[draw.slot] = max(token, 0), draw.row
        if draw.penalized and token >= 0:
            state.seen[draw.slot, token] += 2
        chosen.append(token)
    return draws.new_tensor(chosen)


def sample_drafts_reference(logits: torch.Tensor, draws: torch.Tensor, state: SamplerState) -> None:
    for row, draw in zip(logits, _caught_up(draws, state), strict=True):
        run, seen = state.runs[draw.slot], state.seen[draw.slot]
        before = run[1 : draw.row + 1]
        seen.index_add_(0, before, torch.full_like(before, 2))
        run[draw.row + 1] = max(_choose(_adjusted(row, draw, state, draws[:0]), draw), 0)
        seen.index_add_(0, before, torch.full_like(before, -2))


def _caught_up(draws: torch.Tensor, state: SamplerState) -> list[Draw]:
    return [
        draw._replace(position=draw.position + draw.lags * int(state.accepted[draw.slot]))
        for draw in Draw.unpack_all(draws)
    ]


def _adjusted(
    logits: torch.Tensor, draw: Draw, state: SamplerState, masks: torch.Tensor
) -> torch.Tensor:
    if draw.biased:
        logits = logits + state.biases[draw.slot]
    if draw.penalized:
        seen = state.seen[draw.slot]
        damped = torch.where(logits > 0, logits / draw.repetition, logits * draw.repetition)
        logits = torch.where(seen > 0, damped, logits)
        logits = logits - draw.presence * (seen > 1) - draw.frequency * (seen // 2)
    if draw.mask_words:
        tokens = torch.arange(len(logits), device=logits.device)
        words = torch.nn.functional.pad(
            masks[draw.mask_start :][: draw.mask_words], (0, len(logits))
        )
        logits = logits.masked_fill(words[tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf)
    return logits


def _choose(logits: torch.Tensor, draw: Draw) -> int:
    top = logits.max()
    if not top.isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())

    chances = ((logits - top).double() / draw.temperature).exp()
    chances[chances < draw.min_p] = 0
    if 0 < draw.top_k < len(chances):
        chances[chances < chances.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = chances.sort(descending=True).values
        enough = torch.searchsorted(ranked.cumsum(0), draw.top_p * ranked.sum())
        chances[chances < ranked[enough.clamp(max=len(ranked) - 1)]] = 0
    return int((chances.cpu().numpy() / _waits(draw, len(chances))).argmax())


def _waits(draw: Draw, vocab: int) -> np.ndarray:
    """An exponentially distributed time for each token, from the kernel's own hash."""
    inner = _mix(_mix(np.array([draw.position], np.uint32)) + np.uint32(draw.key_low))
    outer = _mix(inner + np.uint32(draw.key_high))
    bits = _mix(_mix(np.arange(vocab, dtype=np.uint32) ^ inner) + outer)
    waits: np.ndarray = -np.log1p(-(bits + 0.5) / 2**32)
    return waits


def _mix(x: np.ndarray) -> np.ndarray:
    # The multipliers are those of Chris Wellons's public-domain lowbias32.
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return np.asarray(x ^ x >> 16)
