"""One decoder for every family."""

from collections.abc import Sequence
from functools import partial

import torch

from headrace_kernels.batch import Batch
from headrace_workers.model.interface import Blueprint, LayerCache, StepInputs
from headrace_workers.model.linear import Weights
from headrace_workers.model.parts.residual import Residual
from headrace_workers.model.spec import LayerSpec, ModelSpec


class Layer:
    def __init__(self, spec: LayerSpec, weights: Weights, prefix: str, context: int) -> None:
        self._parallel = spec.parallel
        self._mixer_norm = spec.mixer_norm.load(weights, prefix)
        self._mixer = spec.mixer.load(weights, prefix, context)
        norm = spec.feed_forward_norm
        self._feed_forward_norm = norm.load(weights, prefix) if norm else None
        self._feed_forward = spec.feed_forward.load(weights, prefix)

    def forward(
        self, residual: Residual, batch: Batch, cache: LayerCache, kept_rows: torch.Tensor | None
    ) -> None:
        x = residual.normed(self._mixer_norm)
        mixed = self._mixer.mix(x, batch, cache)
        if kept_rows is not None:  # the others are in the cache by now, which is all they were for
            residual.keep(kept_rows)
            x, mixed = x.index_select(0, kept_rows), mixed.index_select(0, kept_rows)
        update = self._mixer.output(mixed)

        if not self._parallel:
            residual.add(update)
        if self._feed_forward_norm:
            x = residual.normed(self._feed_forward_norm)
        if self._parallel:
            residual.add(update)
        residual.add(self._feed_forward(x))


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, context: int) -> None:
        body = f"{spec.body}."
        self._embedding = spec.embedding.load(weights, body)
        self._layers = [
            Layer(layer, weights, f"{body}{spec.layers_name}.{index}.", context)
            for index, layer in enumerate(spec.layers)
        ]
        self._final_norm = spec.final_norm.load(weights, body)
        self._head = spec.embedding.load_head(weights, self._embedding)

    def forward(self, inputs: StepInputs, caches: Sequence[LayerCache]) -> torch.Tensor:
        residual = Residual(self._embedding.table.index_select(0, inputs.token_ids))
        for layer, cache in zip(self._layers, caches, strict=True):
            kept_rows = inputs.wanted_rows if layer is self._layers[-1] else None
            layer.forward(residual, cache.batch(inputs), cache, kept_rows)
        return residual.normed(self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head.in_float32(hidden)


def blueprint(spec: ModelSpec) -> Blueprint:
    return Blueprint(
        runs_on="Headrace's decoder",
        mixers=[layer.mixer.description for layer in spec.layers],
        caches=[layer.mixer.cache for layer in spec.layers],
        width=spec.embedding.width,
        vocab=spec.embedding.vocab,
        context=spec.context,
        replayable=True,
        naming=spec.naming,
        build=partial(Decoder, spec),
    )
