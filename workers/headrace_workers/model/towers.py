"""Vision towers, which are transformers' own modules, filled from our reading of a checkpoint.

Importing transformers takes seconds, so only a model that has a tower imports this.
"""

from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel
from transformers.initialization import no_init_weights

from headrace_workers.errors import StartupError
from headrace_workers.images.interface import Pixels
from headrace_workers.images.processors import (
    Gemma3Processor,
    Gemma4Processor,
    MistralProcessor,
    Processor,
    QwenProcessor,
)
from headrace_workers.model.linear import Weights

# cuDNN's attention is left out, since it compiles a kernel for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Encoder(nn.Module):
    """A tower and its projector, with the names that they have in a checkpoint, after "model."."""

    makes_mask: ClassVar[bool] = False  # of every patch against every other

    def channels_apart(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """A view as [anything, 3, anything]."""
        return pixel_values.view(len(pixel_values), 3, -1)


class QwenEncoder(Encoder):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.visual = AutoModel.from_config(config.vision_config)
        self.visual.patch_embed = _PatchGemm(self.visual.patch_embed.proj)

    def forward(self, pixel_values: torch.Tensor, image_grid_thw: torch.Tensor) -> Any:
        return self.visual(pixel_values, grid_thw=image_grid_thw).pooler_output


class _PatchGemm(nn.Module):
    """A convolution whose kernel is as large as its input is a gemm, and far quicker as one."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class Gemma3Encoder(Encoder):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.multi_modal_projector(self.vision_tower(pixel_values).last_hidden_state)[0]


class Gemma4Encoder(Encoder):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def channels_apart(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return pixel_values.view(-1, 3, 1)

    def forward(self, pixel_values: torch.Tensor, image_position_ids: torch.Tensor) -> Any:
        pooled = self.vision_tower(pixel_values, image_position_ids).last_hidden_state
        return self.embed_vision(pooled)


class MistralEncoder(Encoder):
    makes_mask = True

    def __init__(self, config: Any) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        if config.vision_feature_layer != -1:
            raise StartupError(
                f'"vision_feature_layer" is {config.vision_feature_layer}, and must be -1.'
            )
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = Mistral3MultiModalProjector(config)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        patches = self.vision_tower(pixel_values).last_hidden_state[0]
        return self.multi_modal_projector(patches, [pixel_values.shape[2:]])


ENCODERS: dict[type[Processor], type[Encoder]] = {
    QwenProcessor: QwenEncoder,
    Gemma3Processor: Gemma3Encoder,
    Gemma4Processor: Gemma4Encoder,
    MistralProcessor: MistralEncoder,
}


class Tower:
    """It is built twice, as a model is: by a survey, and then by a loader."""

    def __init__(
        self, kind: type[Encoder], config: Any, processor: Processor, weights: Weights
    ) -> None:
        with no_init_weights():
            encoder = kind(config)
        self.max_tokens, self._device = processor.max_tokens, weights.device
        tensors = {name: _read(weights, encoder, name) for name in encoder.state_dict()}
        encoder.load_state_dict(tensors, assign=True)
        self._encoder = encoder.to(weights.device).eval()  # which moves the tables that it computes
        self._dtype = next(encoder.parameters()).dtype
        self._gain, self._bias = (
            torch.tensor(values[:, None], dtype=torch.float32, device=weights.device)
            for values in processor.normalization
        )

    def embed(self, pixels: Pixels) -> torch.Tensor:
        """[tokens, the language model's width]"""
        inputs = {name: torch.from_numpy(x).to(self._device) for name, x in pixels.inputs.items()}
        raw = inputs["pixel_values"].contiguous()
        normalized = self._encoder.channels_apart(raw) * self._gain + self._bias
        inputs["pixel_values"] = normalized.to(self._dtype).view_as(raw)
        with sdpa_kernel(_ATTENTION):
            embeddings: torch.Tensor = self._encoder(**inputs)
        return embeddings


def _read(weights: Weights, encoder: Encoder, name: str) -> torch.Tensor:
    """A linear layer may be quantized in any of our formats, and is then expanded."""
    path, _, own = name.rpartition(".")
    module = encoder.get_submodule(path)
    shape = getattr(module, own).shape
    if isinstance(module, nn.Linear) and own == "weight":
        return weights.matrix(f"model.{path}", *shape)
    return weights.tensor(f"model.{name}", *shape)
