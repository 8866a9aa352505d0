"""The memory that holds LoRA adapters on the device, and loading one into it."""

import hashlib
import secrets
from contextlib import nullcontext

import torch

from headrace_kernels.lora.lora import LoraStack
from headrace_workers.checkpoint.adapter import open_adapter
from headrace_workers.engine.interface import Adapter
from headrace_workers.errors import StartupError
from headrace_workers.model.adapters import AdapterRoom
from headrace_workers.model.linear import Projection


class DeviceSlots:
    """`AdapterSlots`. Their memory never moves, so graphs outlast any adapter."""

    def __init__(self, room: AdapterRoom, device: torch.device, dtype: torch.dtype) -> None:
        self.count = room.slots
        self._room, self._like = room, torch.empty(0, device=device, dtype=dtype)
        self._stacks: list[tuple[Projection, LoraStack]] = []

    def stack_for(self, projection: Projection) -> LoraStack:
        widths = list(projection.layers.values())
        stack = LoraStack(self.count, self._room.rank, projection.inputs, widths, self._like)
        self._stacks.append((projection, stack))
        return stack

    def load(self, slot: int, source: str) -> Adapter:
        stored, digest = self._room.fit(open_adapter(source)), hashlib.sha256()

        def read(name: str) -> tuple[torch.Tensor, torch.Tensor]:
            a, b = (x.read().to(self._like.dtype) for x in stored[name])
            if not (a.isfinite().all() and b.isfinite().all()):
                raise StartupError(
                    f"In the adapter {source}, {name} has values that are not finite in {a.dtype}. "
                    "Check the adapter's weights and its lora_alpha."
                )
            digest.update(name.encode())
            for x in stored[name]:  # in float32, so that workers of any dtype agree
                digest.update(x.read().float().numpy().tobytes())
            return a, b

        # On a stream of their own, the copies neither wait for the engine's steps nor delay them.
        device = self._like.device
        with torch.cuda.stream(torch.cuda.Stream(device)) if self._like.is_cuda else nullcontext():
            for projection, stack in self._stacks:
                pairs = [read(name) if name in stored else None for name in projection.layers]
                stack.write(slot, pairs)
        return Adapter(slot, digest.hexdigest()[:16], secrets.token_bytes(16))
