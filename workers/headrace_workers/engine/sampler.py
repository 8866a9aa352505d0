"""Each sequence's sampling settings, turned into the sampler kernel's inputs."""

import struct
from array import array
from collections.abc import Sequence
from hashlib import blake2b

import torch

from headrace_kernels.sampling.sample import Draw, SamplerState, sample, sample_drafts
from headrace_workers.engine.arrangement import Row
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import Admission, Chunk, Masks
from headrace_workers.engine.transfer import upload

_COLDEST = 1e-5  # any lower temperature is greedy
_POSITION, _MASK_START, _MASK_WORDS, _ROW, _ROWS, _LAGS = range(6)  # the first words of a `Draw`


class Sampler:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        slots, vocab = limits.max_sequences, limits.vocab_size
        self._device, self._vocab, self._run = device, vocab, 1 + limits.max_drafts
        # Maps a real id to itself. Each slot's latest token and drafts come after those.
        places = torch.arange(vocab + slots * self._run, dtype=torch.int32, device=device)
        self.token_ids = places % vocab
        self.runs = self.token_ids[vocab:].view(slots, self._run)
        self.accepted, self.no_lag = places.new_zeros(slots + 1), slots  # that entry stays zero
        self._state = SamplerState(
            self.runs,
            self.accepted,
            seen=torch.empty(slots, vocab, dtype=torch.int32, device=device),
            biases=torch.empty(slots, vocab, dtype=torch.float32, device=device),
        )
        self._draws = [array("i")] * slots

    def admit(self, admission: Admission) -> None:
        """Set a slot up from the sequence's tokens alone, so that a resumed one draws the same."""
        settings, slot = admission.sampling, admission.slot
        penalties = (
            settings.presence_penalty,
            settings.frequency_penalty,
            settings.repetition_penalty,
        )
        key = blake2b(f"{settings.seed} {settings.choice}".encode(), digest_size=8).digest()
        key_low, key_high = struct.unpack("<2I", key)
        draw = Draw(
            position=0,
            slot=slot,
            top_k=settings.top_k if 0 < settings.top_k < self._state.seen.shape[1] else 0,
            penalized=penalties != (0, 0, 1),
            biased=bool(settings.logit_bias),
            key_low=key_low,
            key_high=key_high,
            temperature=settings.temperature if settings.temperature >= _COLDEST else 0.0,
            top_p=settings.top_p,
            min_p=settings.min_p,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
            repetition=settings.repetition_penalty,
            end_tokens=admission.end_tokens,
        )
        self._draws[slot] = array("i", draw.pack())

        if draw.penalized:
            tokens, prompt = upload(admission.tokens, self._device).long(), admission.prompt_length
            seen = self._state.seen[slot].zero_().index_fill_(0, tokens[:prompt], 1)
            seen.index_add_(0, tokens[prompt:], seen.new_full((len(tokens) - prompt,), 2))
        if draw.biased:
            ids = upload(array("i", settings.logit_bias), self._device)
            bits = array("i", array("f", settings.logit_bias.values()).tobytes())
            values = upload(bits, self._device).view(torch.float32)
            self._state.biases[slot].zero_().index_add_(0, ids, values)

    def places_of(self, rows: Sequence[Row]) -> "array[int]":
        """Where the tokens of decodes lie in `token_ids`. Drafts follow their token there."""
        first, run = self._vocab, self._run
        places = [
            chunk.tokens[0] if chunk.tokens and not chunk.drafts else first + chunk.slot * run + row
            for chunk, row in rows
        ]
        return array("i", places)

    def start_runs(self, chunks: Sequence[Chunk]) -> None:
        """For decodes with drafts. A token that the host knows may not have been drawn here."""
        known = [chunk for chunk in chunks if chunk.tokens]
        if known:
            words = array("i", [c.slot for c in known] + [c.tokens[0] for c in known])
            slots, tokens = upload(words, self._device).chunk(2)
            self.runs[slots, 0] = tokens

    def lag_index(self, chunk: Chunk) -> int:
        """Where `accepted` says how far the chunk's true positions lie beyond those planned."""
        return chunk.slot if chunk.slack else self.no_lag

    def draw(self, logits: torch.Tensor, chunks: Sequence[Chunk], masks: Masks) -> torch.Tensor:
        """A token for each of the chunks' draws, or REJECTED."""
        mask_words = len(masks.words) // max(len(masks.slots), 1)
        first_masks = {slot: index for index, slot in reversed(list(enumerate(masks.slots)))}
        draws = array("i")
        for chunk in chunks:
            first_mask = first_masks.get(chunk.slot)
            for row in range(1 + chunk.drafts):
                draw = self._draw_at(chunk, row)
                if first_mask is not None:
                    draw[_MASK_START], draw[_MASK_WORDS] = (
                        (first_mask + row) * mask_words,
                        mask_words,
                    )
                draws += draw
        words = upload(draws + masks.words, self._device)
        return sample(logits, words[: len(draws)], self._state, words[len(draws) :])

    def draft_draws(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        """For each pass of a draft head."""
        passes, draws = max(chunk.drafts for chunk in chunks), array("i")
        for row in range(passes):
            for chunk in chunks:
                draws += self._draw_at(chunk, row)
        return upload(draws, self._device).chunk(passes)

    def draft(self, logits: torch.Tensor, draws: torch.Tensor) -> None:
        sample_drafts(logits, draws, self._state)

    def _draw_at(self, chunk: Chunk, row: int) -> "array[int]":
        """The slot's own packed `Draw`, changed in place, since hundreds are needed a step."""
        draw = self._draws[chunk.slot]
        draw[_POSITION], draw[_MASK_WORDS] = chunk.end - chunk.drafts + row, 0
        draw[_ROW], draw[_ROWS], draw[_LAGS] = row, 1 + chunk.drafts, chunk.slack > 0
        return draw
