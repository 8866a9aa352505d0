"""Multi-head latent attention (MLA), with only the latent and one rotated key in the cache.

Each head's key and value are linear in the latent. So the key's matrix is applied to the query
instead, and the value's to the result, and every head attends to the same [rotated key | latent].
Ranks share out the heads, and each computes and caches the whole latent.
"""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.attention.attend import Scoring, attend
from headrace_kernels.attention.paged import Heads
from headrace_kernels.attention.rotate import Rotary, rotate_and_store
from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.norm import Norm, add_norm
from headrace_workers.cache.specs import Latent
from headrace_workers.checkpoint.cut import Cut
from headrace_workers.model.interface import LayerCache
from headrace_workers.model.linear import Linear, Projection, RowParallel, Weights
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.residual import Normed
from headrace_workers.model.parts.rope import Rope
from headrace_workers.model.shard import Shard

_NORM_EPSILON = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True)
class LatentAttentionSpec:
    width: int
    query_heads: int
    query_rank: int | None  # None: the queries come straight from the input
    latent: int
    plain_dim: int  # of a query or key: the part that is not rotated
    rotated_dim: int
    value_dim: int
    rope: Rope
    pairs_neighbours: bool  # RoPE turns values 2i and 2i + 1 together

    @property
    def heads(self) -> Heads:
        return Heads(self.query_heads, 1, self.rotated_dim + self.latent, self.latent)

    def splits(self, size: int) -> bool:
        return self.query_heads % size == 0

    def cache(self, shard: Shard) -> Latent:
        return Latent(self.heads.padded_dim)

    @property
    def description(self) -> str:
        return f"latent attention, {self.query_heads} heads on a latent of {self.latent}"

    def load(self, weights: Weights, prefix: str, context: int, shard: Shard) -> "LatentAttention":
        own, heads, latent = f"{prefix}self_attn.", self.query_heads, self.latent

        def norm(name: str, size: int) -> Norm:
            return NormSpec(name, size, _NORM_EPSILON).load(weights, own)

        query_order = self._rotated_first(heads, self.plain_dim)
        query_name = "q_b_proj" if self.query_rank else "q_proj"
        query = Projection(
            {own + query_name: len(query_order)},
            self.query_rank or self.width,
            output_order=query_order,
            cut=Cut(shard.channels((heads, self.plain_dim + self.rotated_dim))),
        )
        downs = {own + "kv_a_proj_with_mqa": self.heads.dim}
        if self.query_rank:
            downs[own + "q_a_proj"] = self.query_rank
        down = Projection(downs, self.width, output_order=self._rotated_first(1, latent))
        up_dim = self.plain_dim + self.value_dim
        up_cut = Cut(shard.channels((heads, up_dim)))
        ups = weights.matrix(own + "kv_b_proj", heads * up_dim, latent, up_cut)
        to_keys, to_values = ups.view(-1, up_dim, latent).tensor_split([self.plain_dim], dim=1)
        output = Projection({own + "o_proj": self.width}, heads * self.value_dim)
        return LatentAttention(
            replace(self, query_heads=shard.heads(heads)),
            down=weights.linear(down),
            latent_norm=norm("kv_a_layernorm", latent),
            query_norm=norm("q_a_layernorm", self.query_rank) if self.query_rank else None,
            query=weights.linear(query),
            to_keys=to_keys,
            to_values=to_values,
            rotary=self.rope.rotary(context, weights.device),
            output=RowParallel.load(
                weights, output, shard.channels((heads, self.value_dim)), shard
            ),
        )

    def _rotated_first(self, heads: int, plain_dim: int) -> torch.Tensor:
        """Sorts each head from [plain | rotated] to [firsts of pairs | seconds | plain]."""
        stored = torch.arange(heads * (plain_dim + self.rotated_dim)).view(heads, -1)
        plain, rotated = stored.tensor_split([plain_dim], dim=1)
        if self.pairs_neighbours:
            rotated = torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1)
        return torch.cat([rotated, plain], dim=1).flatten()


@dataclass(frozen=True)
class LatentAttention:
    spec: LatentAttentionSpec  # with this rank's heads
    down: Linear
    latent_norm: Norm
    query_norm: Norm | None
    query: Linear
    to_keys: torch.Tensor  # [heads, plain_dim, latent]
    to_values: torch.Tensor  # [heads, value_dim, latent]
    rotary: Rotary
    output: RowParallel

    def mix(self, x: Normed, batch: Batch, cache: LayerCache) -> torch.Tensor:
        spec, heads, rows = self.spec, self.spec.heads, len(x)
        rotated = spec.rotated_dim
        down = self.down(x, batch.adapters)
        rotated_key, latent, query_input = down.tensor_split([rotated, heads.dim], dim=1)
        q_input = _normed(query_input, self.query_norm) if self.query_norm else x
        q = self.query(q_input, batch.adapters).view(rows, heads.queries, -1)

        qk = q.new_empty(rows, heads.queries + 1, heads.dim)
        qk[:, :-1, :rotated] = q[..., :rotated]
        qk[:, :-1, rotated:] = _by_head(q[..., rotated:], self.to_keys)
        qk[:, -1, :rotated] = rotated_key
        qk[:, -1, rotated:] = _normed(latent, self.latent_norm)

        blocks = cache.paged(heads)
        queries = rotate_and_store(qk.flatten(1), blocks, batch, heads, self.rotary)
        scale = (spec.plain_dim + rotated) ** -0.5 * spec.rope.score_gain
        mixed = attend(queries, blocks, batch, heads, Scoring(scale))
        values = _by_head(mixed.view(rows, heads.queries, -1), self.to_values.mT)
        return values.contiguous().flatten(1)


def _normed(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return add_norm(x.float().contiguous(), None, norm)


def _by_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[rows, heads, inputs] times [heads, inputs, outputs]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
