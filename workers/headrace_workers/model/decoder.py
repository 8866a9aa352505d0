"""One transformer decoder for every family in `families`."""

from dataclasses import dataclass
from functools import partial

import torch

from headrace_kernels.activation import activate
from headrace_kernels.attention import Scoring, attend
from headrace_kernels.norm import Norm, add_norm
from headrace_kernels.paged import Batch, Heads, rotate_and_store
from headrace_workers.model.families import Architecture
from headrace_workers.model.interface import Blueprint
from headrace_workers.model.linear import Linear, Projection, Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    scoring: Scoring
    output: Linear
    mlp_norm: Norm | None
    up: Linear
    activation_divisor: torch.Tensor | None  # AWQ moves scales here from the next layer's weights
    down: Linear


class Decoder:
    def __init__(self, shape: Architecture, weights: Weights, context: int) -> None:
        self.shape = shape
        embedding = f"{shape.names.embedding}.weight"
        shared = weights.shared(embedding, "lm_head.weight") if shape.tied else None
        self.embedding = weights.tensor(shared or embedding, shape.vocab, shape.width)
        self.layers = [_layer(shape, weights, index) for index in range(len(shape.windows))]
        self.final_norm = _norm(shape, weights, shape.names.final_norm, shape.width)
        self.head = (
            Linear.dense(self.embedding)
            if shared
            else weights.linear(Projection({"lm_head": shape.vocab}, shape.width, exact=True))
        )
        self.rotations = shape.rope.table(context).to(self.embedding.device)

    def forward(
        self, tokens: torch.Tensor, batch: Batch, cache: torch.Tensor, wanted: torch.Tensor | None
    ) -> torch.Tensor:
        # Each sublayer's result is an update, which the next norm adds to the residual.
        residual, update = self.embedding.index_select(0, tokens).float(), None
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = add_norm(residual, update, layer.attention_norm)
            mixed = self._attention(layer, x, batch, layer_cache)
            if wanted is not None and layer is self.layers[-1]:
                # The other rows are in the cache by now, which is all that they were for.
                residual, x, mixed = (t.index_select(0, wanted) for t in (residual, x, mixed))
            update = layer.output(mixed)
            if layer.mlp_norm:
                x = add_norm(residual, None if self.shape.parallel else update, layer.mlp_norm)
            update = update + self._mlp(layer, x) if self.shape.parallel else self._mlp(layer, x)
        return add_norm(residual, update, self.final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.head.in_float32(hidden)

    def _attention(
        self, layer: Layer, x: torch.Tensor, batch: Batch, cache: torch.Tensor
    ) -> torch.Tensor:
        heads = self.shape.heads
        queries = rotate_and_store(
            layer.qkv(x), cache, batch, heads, self.rotations, layer.head_norms
        )
        return attend(queries, cache, batch, heads, layer.scoring)

    def _mlp(self, layer: Layer, x: torch.Tensor) -> torch.Tensor:
        x = activate(layer.up(x), self.shape.activation, gated=len(self.shape.names.up) == 2)
        return layer.down(x if layer.activation_divisor is None else x / layer.activation_divisor)


def blueprint(shape: Architecture) -> Blueprint:
    return Blueprint(
        runs_on="Headrace's decoder",
        layers=len(shape.windows),
        heads=shape.heads,
        width=shape.width,
        vocab=shape.vocab,
        context=shape.context,
        replayable=True,
        build=partial(Decoder, shape),
    )


def _layer(shape: Architecture, weights: Weights, index: int) -> Layer:
    names, heads, width = shape.names, shape.heads, shape.width
    prefix = f"{names.layers}.{index}."

    def norm(name: str, size: int = width) -> Norm:
        return _norm(shape, weights, prefix + name, size)

    def linear(
        outputs: dict[str, int], inputs: int, bias: bool, order: torch.Tensor | None = None
    ) -> Linear:
        layers = {prefix + name: count for name, count in outputs.items()}
        return weights.linear(Projection(layers, inputs, bias, output_order=order))

    sizes = [heads.queries * heads.dim, heads.kv * heads.dim, heads.kv * heads.dim]
    qkv = dict(zip(names.qkv, sizes if len(names.qkv) == 3 else [sum(sizes)], strict=True))
    order = _queries_keys_values(heads) if shape.qkv_by_kv_head else None
    scales = f"{prefix}mlp.act.scales"
    divisor = weights.tensor(scales, shape.mlp_width) if weights.has(scales) else None
    return Layer(
        attention_norm=norm(names.attention_norm),
        qkv=linear(qkv, width, shape.qkv_bias, order),
        head_norms=names.head_norms
        and (norm(names.head_norms[0], heads.dim), norm(names.head_norms[1], heads.dim)),
        scoring=Scoring(heads.dim**-0.5, shape.windows[index]),
        output=linear({names.output: width}, sizes[0], shape.output_bias),
        mlp_norm=norm(names.mlp_norm) if names.mlp_norm else None,
        up=linear(dict.fromkeys(names.up, shape.mlp_width), width, shape.mlp_bias),
        activation_divisor=divisor,
        down=linear({names.down: width}, shape.mlp_width, shape.mlp_bias),
    )


def _norm(shape: Architecture, weights: Weights, name: str, size: int) -> Norm:
    weight = weights.tensor(f"{name}.weight", size)
    bias = weights.tensor(f"{name}.bias", size) if shape.layer_norm else None
    return Norm(weight, bias, shape.epsilon, centred=shape.layer_norm)


def _queries_keys_values(heads: Heads) -> torch.Tensor:
    """The order that sorts outputs stored by KV head into all queries, all keys, all values."""
    stored = torch.arange((heads.queries + 2 * heads.kv) * heads.dim).view(heads.kv, -1, heads.dim)
    return torch.cat([stored[:, :-2].flatten(), stored[:, -2].flatten(), stored[:, -1].flatten()])
