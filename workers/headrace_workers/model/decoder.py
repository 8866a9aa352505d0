"""One decoder for every family."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.norm import Norm
from headrace_workers.model.interface import Blueprint, LayerCache, StepInputs
from headrace_workers.model.linear import Weights
from headrace_workers.model.parts.attention import AttentionSpec
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed, Residual, Rows
from headrace_workers.model.shard import WHOLE, CannotSplit, Shard
from headrace_workers.model.spec import MixerSpec, ModelSpec

_MAX_RANKS = 128  # among which a refusal looks for sizes to offer


class Layer:
    def __init__(
        self, model: ModelSpec, index: int, shard: Shard, weights: Weights, context: int
    ) -> None:
        spec, prefix = model.layers[index], f"{model.body}.{model.layers_name}.{index}."
        self._spec, self._index = spec, index

        def optional(norm: NormSpec | None) -> Norm | None:
            return norm.load(weights, prefix) if norm else None

        self._mixer_norm = spec.mixer_norm.load(weights, prefix)
        self._mixer = spec.mixer.load(weights, prefix, context, shard)
        self._mixer_post_norm = optional(spec.mixer_post_norm)
        self._feed_forward_norm = optional(spec.feed_forward_norm)
        self._feed_forward = spec.feed_forward.load(weights, prefix, shard)
        self._feed_forward_post_norm = optional(spec.feed_forward_post_norm)
        embeddings = model.layer_embeddings
        self._embedding_gate = embeddings.load_gate(weights, prefix) if embeddings else None
        self._scalar = 1.0
        if spec.scalar_name:
            self._scalar = float(weights.tensor(prefix + spec.scalar_name, 1, dtype=torch.float32))

    def forward(
        self, rows: Rows, batch: Batch, cache: LayerCache, kept_rows: torch.Tensor | None
    ) -> None:
        spec, residual = self._spec, rows.residual
        x = Normed(residual, self._mixer_norm)
        mixed = self._mixer.mix(x, batch, cache)
        if kept_rows is not None:  # the others are in the cache by now, which is all they were for
            rows.keep(kept_rows)
            x, mixed = Normed(residual, self._mixer_norm), mixed.index_select(0, kept_rows)
        update = self._mixer.output(mixed, rows.adapters)

        if not spec.parallel:
            residual.add(update, self._mixer_post_norm, spec.update_scale)
        if self._feed_forward_norm:
            x = Normed(residual, self._feed_forward_norm)
        result = self._feed_forward(x, rows)
        if spec.parallel:
            result += update
        residual.add(result, self._feed_forward_post_norm, spec.update_scale)

        if self._embedding_gate and rows.layer_embeddings is not None:
            self._embedding_gate.add_to(rows, rows.layer_embeddings[:, self._index])
        if spec.scalar_name:
            residual.rescale(self._scalar)


class Decoder:
    def __init__(self, spec: ModelSpec, shard: Shard, weights: Weights, context: int) -> None:
        body, by_layer = f"{spec.body}.", spec.layer_embeddings
        self._embedding = spec.embedding.load(weights, body, shard)
        self._layer_embeddings = by_layer.load(weights, body) if by_layer else None
        self._layers = [
            Layer(spec, index, shard, weights, context) for index in range(len(spec.layers))
        ]
        self._final_norm = spec.final_norm.load(weights, body)
        head = spec.draft_head
        self.draft_head = head.load(weights, self._embedding, context, shard) if head else None

    def forward(self, inputs: StepInputs, caches: Sequence[LayerCache]) -> torch.Tensor:
        embeddings = inputs.embedded(self._embedding.embed)
        batch = inputs.batches[0]
        rows = Rows(Residual(embeddings), batch.positions, batch.adapters)
        if self._layer_embeddings:
            rows.layer_embeddings = self._layer_embeddings(inputs, embeddings)
        for layer, cache in zip(self._layers, caches, strict=True):
            kept_rows = inputs.wanted_rows if layer is self._layers[-1] else None
            layer.forward(rows, cache.batch(inputs), cache, kept_rows)
        return rows.residual.normed(self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._embedding.logits(hidden)


def blueprint(spec: ModelSpec, shard: Shard = WHOLE) -> Blueprint:
    _require_split([layer.mixer for layer in spec.layers], shard.size)
    ropes = {layer.mixer.rope for layer in spec.layers}
    attentions = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)]
    plain = Blueprint(
        runs_on="Headrace's decoder",
        mixers=[layer.mixer.description for layer in spec.layers],
        caches=[layer.mixer.cache(shard) for layer in spec.layers],
        width=spec.embedding.width,
        vocab=spec.embedding.vocab,
        context=spec.context,
        replayable=True,
        naming=spec.naming,
        build=partial(Decoder, replace(spec, draft_head=None), shard),
        shard=shard,
        long_from=spec.long_from,
        position_bytes=sum(rope.position_bytes for rope in ropes if rope),
        has_image_axes=any(any(attention.rope.axis_pairs) for attention in attentions),
        sees_whole_images=any(attention.sees_whole_images for attention in attentions),
    )
    if not spec.draft_head or not spec.draft_head.mixer.splits(shard.size):
        return plain
    drafting = replace(
        plain,
        caches=[*plain.caches, spec.draft_head.mixer.cache(shard)],
        build=partial(Decoder, spec, shard),
        draft_head=spec.draft_head.telltale,
    )
    return replace(plain, with_draft_head=drafting)


def _require_split(mixers: Sequence[MixerSpec], size: int) -> None:
    """Heads alone decide. Every other width can be shared unevenly."""
    misfit = next((mixer for mixer in mixers if not mixer.splits(size)), None)
    if misfit is None:
        return
    sizes = [n for n in range(1, _MAX_RANKS + 1) if all(mixer.splits(n) for mixer in mixers)]
    raise CannotSplit(
        f"The model cannot be split across {size} ranks, which cannot have equal shares of its "
        f"{misfit.description}. Give --tensor-parallel-size a size that divides it: "
        f"{', '.join(map(str, sizes))}."
    )
