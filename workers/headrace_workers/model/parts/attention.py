"""Grouped-query attention, with an optional window, sinks, head norms and output gate."""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.attention.attend import Scoring, attend
from headrace_kernels.attention.paged import Heads
from headrace_kernels.attention.rotate import HeadNorms, Rotary, rotate_and_store
from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.gate import gate
from headrace_workers.cache.specs import Paged, SharedWith
from headrace_workers.checkpoint.cut import Cut
from headrace_workers.model.interface import LayerCache
from headrace_workers.model.linear import Linear, Projection, RowParallel, Weights
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed
from headrace_workers.model.parts.rope import Rope
from headrace_workers.model.shard import Shard, divides_heads


@dataclass(frozen=True)
class AttentionSpec:
    width: int
    heads: Heads
    rope: Rope
    window: int | None = None
    scale: float | None = None  # of the scores, if not one over the root of the head's size
    cap: float | None = None  # as in `Scoring`
    sinks: bool = False
    sees_whole_images: bool = False  # an image's tokens see its later ones too
    values_from_keys: bool = False  # they start as the keys do, before any norm or rotation
    shares_cache_of: int | None = None  # a layer whose keys and values this one uses
    norms_values: bool = False  # without a weight
    head_norm: NormSpec | None = None  # for each head's query and key; its name is not used
    output_gate: bool = False  # each head's query is stored with its gate after it
    qkv_bias: bool = False
    output_bias: bool = False
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_kv_head: bool = False  # a fused QKV holds each KV head's queries, key and value in turn
    output_name: str = "self_attn.o_proj"

    def splits(self, size: int) -> bool:
        return divides_heads(size, self.heads.queries, self.heads.kv)

    def cache(self, shard: Shard) -> Paged | SharedWith:
        if self.shares_cache_of is not None:
            return SharedWith(self.shares_cache_of)
        return Paged(shard.heads(self.heads.kv), self.heads.padded_dim, self.window)

    @property
    def description(self) -> str:
        words = describe_attention(self.heads, self.window)
        return words if self.shares_cache_of is None else f"{words}, on an earlier layer's cache"

    def load(self, weights: Weights, prefix: str, context: int, shard: Shard) -> "Attention":
        heads = self.heads
        queries, keys = heads.queries * heads.dim, heads.kv * heads.dim
        kv_parts = 0 if self.shares_cache_of is not None else 1 if self.values_from_keys else 2
        sizes = [queries * (1 + self.output_gate), *[keys] * kv_parts]
        names = [prefix + name for name in self.qkv_names]
        stored = dict(zip(names, sizes if len(names) == 3 else [sum(sizes)], strict=False))
        query_run, kv_run = (heads.queries, heads.dim), (heads.kv, heads.dim)
        cut = Cut(shard.channels(*[query_run] * (1 + self.output_gate), *[kv_run] * kv_parts))
        order = self._output_order()
        qkv = Projection(stored, self.width, self.qkv_bias, output_order=order, cut=cut)
        output = Projection({prefix + self.output_name: self.width}, queries, self.output_bias)
        head_norms, sinks = None, None
        if self.head_norm:
            head_norms = HeadNorms(
                self.head_norm.named("self_attn.q_norm").load(weights, prefix),
                self.head_norm.named("self_attn.k_norm").load(weights, prefix)
                if kv_parts
                else None,
                self.norms_values,
            )
        if self.sinks:
            sinks = weights.tensor(f"{prefix}self_attn.sinks", heads.queries, dtype=torch.float32)
            sinks = Cut(shard.channels((heads.queries, 1))).rows(sinks)
        own_heads = replace(heads, queries=shard.heads(heads.queries), kv=shard.heads(heads.kv))
        return Attention(
            replace(self, heads=own_heads),
            weights.linear(qkv),
            head_norms,
            self.rope.rotary(context, weights.device),
            Scoring(
                self.scale or heads.dim**-0.5,
                self.window,
                self.cap,
                sinks,
                looks_ahead=self.sees_whole_images,
            ),
            RowParallel.load(weights, output, shard.channels(query_run), shard),
        )

    def _output_order(self) -> torch.Tensor | None:
        """Sorts the first stored layer's outputs towards [gates | queries | keys | values]."""
        heads = self.heads
        if self.output_gate:
            stored = torch.arange(2 * heads.queries * heads.dim).view(heads.queries, 2, heads.dim)
            return torch.cat([stored[:, 1].flatten(), stored[:, 0].flatten()])
        if self.qkv_by_kv_head:
            stored = torch.arange((heads.queries + 2 * heads.kv) * heads.dim)
            parts = stored.view(heads.kv, -1, heads.dim).split([heads.group, 1, 1], dim=1)
            return torch.cat([part.flatten() for part in parts])
        return None


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec  # with this rank's heads
    qkv: Linear
    head_norms: HeadNorms | None
    rotary: Rotary
    scoring: Scoring
    output: RowParallel

    def mix(self, x: Normed, batch: Batch, cache: LayerCache) -> torch.Tensor:
        heads = self.spec.heads
        queries, gates = self.store(x, batch, cache)
        mixed = attend(queries, cache.paged(heads), batch, heads, self.scoring)
        return mixed if gates is None else gate(mixed, gates, "sigmoid")

    def store(
        self, x: Normed, batch: Batch, cache: LayerCache
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Adds the rows to the cache, and returns their queries and any gates."""
        heads = self.spec.heads
        qkv, gates = self.qkv(x, batch.adapters), None
        if self.spec.output_gate:
            gates, qkv = qkv.tensor_split([heads.queries * heads.dim], dim=1)
        blocks = cache.paged(heads)
        return rotate_and_store(qkv, blocks, batch, heads, self.rotary, self.head_norms), gates


def describe_attention(heads: Heads, window: int | None) -> str:
    words = f"attention, {heads.queries} heads of {heads.dim} on {heads.kv} KV heads"
    return f"{words}, window {window}" if window else words
