"""Copies between host and device that never make the host wait."""

from array import array

import torch


def pinned(words: "array[int]", device: torch.device) -> torch.Tensor:
    """torch keeps pinned memory from reuse until the copies that read it are done."""
    host = torch.empty(
        len(words), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
    )
    # torch's own copy of anything large would wake a thread on every core, and leave it spinning.
    host.numpy()[:] = words
    return host


def upload(words: "array[int]", device: torch.device) -> torch.Tensor:
    return pinned(words, device).to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """The result holds its values once the device has passed this point in its stream."""
    return tensor.to("cpu", non_blocking=True)
