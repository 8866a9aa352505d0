"""The gated delta net: linear attention whose state has one size, however long the context."""

from dataclasses import dataclass, replace

import torch

from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.gate import Function, gate
from headrace_kernels.elementwise.norm import Norm
from headrace_kernels.recurrent.delta_net import DeltaWeights, delta_net
from headrace_kernels.recurrent.state import DeltaHeads
from headrace_workers.cache.specs import Recurrent
from headrace_workers.checkpoint.cut import Cut
from headrace_workers.model.interface import LayerCache
from headrace_workers.model.linear import Linear, Projection, RowParallel, Weights
from headrace_workers.model.parts.residual import Normed
from headrace_workers.model.shard import Shard, divides_heads


@dataclass(frozen=True)
class DeltaNetSpec:
    width: int
    heads: DeltaHeads
    epsilon: float
    output_gate: Function = "silu"
    name: str = "linear_attn"
    rope: None = None

    def splits(self, size: int) -> bool:
        return divides_heads(size, self.heads.values, self.heads.keys)

    def cache(self, shard: Shard) -> Recurrent:
        return Recurrent(4 * self._own_heads(shard).state_words)

    @property
    def description(self) -> str:
        heads = self.heads
        return f"gated delta net, {heads.values} heads of {heads.dim} on {heads.keys} key heads"

    def load(self, weights: Weights, prefix: str, context: int, shard: Shard) -> "DeltaNet":
        heads, own = self.heads, f"{prefix}{self.name}."
        values = heads.values * heads.dim
        key_run, value_run = (heads.keys, heads.dim), (heads.values, heads.dim)
        qkv_runs, scalar_run = (key_run, key_run, value_run), (heads.values, 1)

        def cut(*runs: tuple[int, int]) -> Cut:
            return Cut(shard.channels(*runs))

        def floats(name: str, *shape: int) -> torch.Tensor:
            return weights.tensor(own + name, *shape, dtype=torch.float32)

        qkvz = {own + "in_proj_qkv": heads.channels, own + "in_proj_z": values}
        gates = {own + "in_proj_a": heads.values, own + "in_proj_b": heads.values}
        output = Projection({own + "out_proj": self.width}, values)
        taps = cut(*qkv_runs).rows(floats("conv1d.weight", heads.channels, 1, heads.conv_width))
        return DeltaNet(
            replace(self, heads=self._own_heads(shard)),
            qkvz=weights.linear(Projection(qkvz, self.width, cut=cut(*qkv_runs, value_run))),
            # An error in a decay compounds with every token, and these are small.
            gates=weights.linear(
                Projection(gates, self.width, exact=True, cut=cut(scalar_run, scalar_run))
            ),
            weights=DeltaWeights(
                convolution=taps[:, 0].T.contiguous(),
                decay_rates=cut(scalar_run).rows(floats("A_log", heads.values)).exp(),
                decay_biases=cut(scalar_run).rows(floats("dt_bias", heads.values)),
            ),
            norm=Norm(floats("norm.weight", heads.dim), None, self.epsilon),
            output=RowParallel.load(weights, output, shard.channels(value_run), shard),
        )

    def _own_heads(self, shard: Shard) -> DeltaHeads:
        heads = self.heads
        return replace(heads, keys=shard.heads(heads.keys), values=shard.heads(heads.values))


@dataclass(frozen=True)
class DeltaNet:
    spec: DeltaNetSpec  # with this rank's heads
    qkvz: Linear
    gates: Linear
    weights: DeltaWeights
    norm: Norm
    output: RowParallel

    def mix(self, x: Normed, batch: Batch, cache: LayerCache) -> torch.Tensor:
        heads = self.spec.heads
        gates = self.gates(x, batch.adapters)
        qkv, z = self.qkvz(x, batch.adapters).tensor_split([heads.channels], dim=1)
        mixed = delta_net(qkv, gates, cache.states(), batch, heads, self.weights)
        return gate(mixed, z, self.spec.output_gate, self.norm)
