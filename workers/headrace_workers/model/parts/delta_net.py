"""The gated delta net: linear attention whose state has one size, however long the context."""

from dataclasses import dataclass

import torch

from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.gate import Function, gate
from headrace_kernels.elementwise.norm import Norm
from headrace_kernels.recurrent.delta_net import DeltaWeights, delta_net
from headrace_kernels.recurrent.state import DeltaHeads
from headrace_workers.cache.specs import Recurrent
from headrace_workers.model.interface import LayerCache
from headrace_workers.model.linear import Linear, Projection, Weights
from headrace_workers.model.parts.residual import Normed


@dataclass(frozen=True)
class DeltaNetSpec:
    width: int
    heads: DeltaHeads
    epsilon: float
    output_gate: Function = "silu"
    name: str = "linear_attn"
    rope: None = None

    @property
    def cache(self) -> Recurrent:
        return Recurrent(4 * self.heads.state_words)

    @property
    def description(self) -> str:
        heads = self.heads
        return f"gated delta net, {heads.values} heads of {heads.dim} on {heads.keys} key heads"

    def load(self, weights: Weights, prefix: str, context: int) -> "DeltaNet":
        heads, own = self.heads, f"{prefix}{self.name}."
        values = heads.values * heads.dim

        def floats(name: str, *shape: int) -> torch.Tensor:
            return weights.tensor(own + name, *shape, dtype=torch.float32)

        qkvz = {own + "in_proj_qkv": heads.channels, own + "in_proj_z": values}
        gates = {own + "in_proj_a": heads.values, own + "in_proj_b": heads.values}
        taps = floats("conv1d.weight", heads.channels, 1, heads.conv_width)
        return DeltaNet(
            self,
            qkvz=weights.linear(Projection(qkvz, self.width)),
            # An error in a decay compounds with every token, and these are small.
            gates=weights.linear(Projection(gates, self.width, exact=True)),
            weights=DeltaWeights(
                convolution=taps[:, 0].T.contiguous(),
                decay_rates=floats("A_log", heads.values).exp(),
                decay_biases=floats("dt_bias", heads.values),
            ),
            norm=Norm(floats("norm.weight", heads.dim), None, self.epsilon),
            output=weights.linear(Projection({own + "out_proj": self.width}, values)),
        )


@dataclass(frozen=True)
class DeltaNet:
    spec: DeltaNetSpec
    qkvz: Linear
    gates: Linear
    weights: DeltaWeights
    norm: Norm
    output: Linear

    def mix(self, x: Normed, batch: Batch, cache: LayerCache) -> torch.Tensor:
        heads = self.spec.heads
        gates = self.gates(x, batch.adapters)
        qkv, z = self.qkvz(x, batch.adapters).tensor_split([heads.channels], dim=1)
        mixed = delta_net(qkv, gates, cache.states(), batch, heads, self.weights)
        return gate(mixed, z, self.spec.output_gate, self.norm)
