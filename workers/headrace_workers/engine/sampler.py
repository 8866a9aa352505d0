"""Each sequence's sampling settings, turned into the sampler kernel's inputs."""

import struct
from array import array
from hashlib import blake2b

import torch

from headrace_kernels.sampling.sample import Draw, SamplerState, sample
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import Admission, Masks
from headrace_workers.engine.transfer import upload

_COLDEST = 1e-5  # any lower temperature is greedy


class Sampler:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        slots, vocab = limits.max_sequences, limits.vocab_size
        self._device = device
        # Maps a real id to itself, and `vocab + slot` to the token that the slot drew last.
        self.token_ids = torch.arange(vocab + slots, dtype=torch.int32, device=device) % vocab
        self._state = SamplerState(
            latest=self.token_ids[vocab:],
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

    def draw(
        self, logits: torch.Tensor, places: list[tuple[int, int]], masks: Masks
    ) -> torch.Tensor:
        """A token for each (slot, position). No slot may appear twice."""
        mask_words = len(masks.words) // max(len(masks.slots), 1)
        mask_starts = {slot: index * mask_words for index, slot in enumerate(masks.slots)}
        draws = array("i")
        for slot, position in places:
            draw = self._draws[slot]  # whose first words are the position and where the mask lies
            draw[0] = position
            draw[1] = mask_starts.get(slot, 0)
            draw[2] = mask_words if slot in mask_starts else 0
            draws += draw
        words = upload(draws + masks.words, self._device)
        return sample(logits, words[: len(draws)], self._state, words[len(draws) :])
