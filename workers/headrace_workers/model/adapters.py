"""Fitting LoRA adapters to a model's linear layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace_workers.checkpoint.adapter import A, B, StoredAdapter
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.store import Stored
from headrace_workers.errors import StartupError
from headrace_workers.model.linear import Projection
from headrace_workers.model.weights import listed

_LAYERS = "model.layers."
_MULTIMODAL_LAYERS = ("model.language_model.layers.", "language_model.model.layers.")


@dataclass(frozen=True)
class AdapterRoom:
    """What a model has set aside for adapters. Any slot can hold any adapter that fits."""

    slots: int
    rank: int
    projections: Sequence[Projection]
    naming: Naming

    @property
    def values(self) -> int:
        held = (projection.held() for projection in self.projections)
        widths = (len(p.layers) * p.inputs + p.outputs for p in held)
        return self.slots * self.rank * sum(widths)

    def fit(self, adapter: StoredAdapter) -> dict[str, tuple[Stored, Stored]]:
        """Its A and B for each linear layer that has them, by the model's name for the layer."""
        if adapter.rank > self.rank:
            raise StartupError(
                f"The adapter {adapter.source} has rank {adapter.rank}, but memory is set aside "
                f"for rank {self.rank}. Start the worker with --max-lora-rank {adapter.rank}."
            )
        # It may have been trained on the multimodal model, of which this is the text alone.
        naming = replace(self.naming, skipped=()).also_spelling(_LAYERS, *_MULTIMODAL_LAYERS)
        tensors = Inventory(adapter.tensors, naming)
        pairs, misfits = {}, []
        for projection in self.projections:
            for name, outputs in projection.layers.items():
                a, b = tensors.claim(name + A), tensors.claim(name + B)
                if a is None or b is None:
                    continue
                pairs[name] = a, b
                if (a.shape[1], b.shape[0]) != (projection.inputs, outputs):
                    misfits.append(
                        f"{name} has {projection.inputs} inputs and {outputs} outputs, but the "
                        f"adapter's has {a.shape[1]} and {b.shape[0]}"
                    )
        trained_on = f" It says that it was trained on {adapter.base}." if adapter.base else ""
        if misfits:
            raise StartupError(
                f"The adapter {adapter.source} is for another model:{listed(misfits)}\n"
                f"Serve it on its own base.{trained_on}"
            )
        strays = [name.removesuffix(A) for name in tensors.unread() if name.endswith(A)]
        if strays:
            raise StartupError(
                f"The adapter {adapter.source} changes modules that this model lacks, or that "
                f"cannot take an adapter:{listed(strays)}\n"
                "Experts, routers, kv_b_proj, the output head and vision towers cannot. For those, "
                f"merge the adapter into its model. Otherwise serve it on its own base.{trained_on}"
            )
        return pairs
