"""Gemma 4's per-layer embeddings: each layer adds a small one of the token, through a gate."""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.elementwise.activation import Activation, activate
from headrace_kernels.elementwise.norm import Norm, add_norm
from headrace_kernels.gemm.embed import Table, embed
from headrace_workers.model.interface import StepInputs
from headrace_workers.model.linear import Linear, Projection, Weights
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Rows


@dataclass(frozen=True)
class LayerEmbeddingsSpec:
    vocab: int
    layers: int
    size: int  # of one layer's embedding
    activation: Activation
    norm: NormSpec  # of the model's width; its name is not used
    pad_token: int  # which is looked up for an image's rows

    def load(self, weights: Weights, prefix: str) -> "LayerEmbeddings":
        total, width = self.layers * self.size, self.norm.size
        # Scaling a norm's input by 1 / sqrt(width) is the same as scaling its epsilon by the width.
        norm = replace(self.norm, size=self.size, epsilon=self.norm.epsilon * width)
        return LayerEmbeddings(
            self,
            weights.table(f"{prefix}embed_tokens_per_layer", self.vocab, total),
            weights.linear(Projection({f"{prefix}per_layer_model_projection": total}, width)),
            norm.named("per_layer_projection_norm").load(weights, prefix),
        )

    def load_gate(self, weights: Weights, prefix: str) -> "EmbeddingGate":
        width = self.norm.size
        return EmbeddingGate(
            self.activation,
            weights.linear(Projection({f"{prefix}per_layer_input_gate": self.size}, width)),
            weights.linear(Projection({f"{prefix}per_layer_projection": width}, self.size)),
            self.norm.named("post_per_layer_input_norm").load(weights, prefix),
        )


@dataclass(frozen=True)
class LayerEmbeddings:
    spec: LayerEmbeddingsSpec
    table: Table
    projection: Linear
    norm: Norm

    def __call__(self, inputs: StepInputs, embeddings: torch.Tensor) -> torch.Tensor:
        """[rows, layers, size]"""
        size, token_ids = self.spec.size, inputs.token_ids
        if inputs.images:
            token_ids = token_ids.index_fill(0, inputs.images.rows, self.spec.pad_token)
        looked_up = embed(self.table, token_ids).view(-1, size)
        adapters = inputs.batches[0].adapters
        projected = self.projection(embeddings.to(self.table.dtype), adapters).view(-1, size)
        both = add_norm(projected.float(), None, self.norm).add_(looked_up, alpha=size**0.5)
        return both.mul_(2**-0.5).view(len(token_ids), -1, size)


@dataclass(frozen=True)
class EmbeddingGate:
    activation: Activation
    gate: Linear
    projection: Linear
    post_norm: Norm

    def add_to(self, rows: Rows, embeddings: torch.Tensor) -> None:
        both = torch.cat([self.gate(rows.residual.settled(), rows.adapters), embeddings], dim=1)
        inner = activate(both, self.activation, gated=True)
        rows.residual.add(self.projection(inner, rows.adapters), self.post_norm)
