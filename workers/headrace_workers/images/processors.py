"""How each family resizes an image and writes it into a prompt.

The resizing is transformers' own, by its Pillow backend, whether or not torchvision is installed.
"""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from headrace_queue import jobs
from headrace_workers.errors import BadImage
from headrace_workers.images.decoding import decode
from headrace_workers.images.interface import Pixels

Inputs = dict[str, np.ndarray]
Spell = Callable[[int], str]  # a special token's text, from its id

# Qwen's checkpoints allow 16,384 tokens. Attention over four times as many patches would then
# hold up every other stream for each photograph from a phone.
_USUAL_QWEN_TOKENS = 4096
_LOW_DETAIL = (512, 512)  # as OpenAI has it


class Processor(ABC):
    """A worker pickles it into a sandbox. `config` is transformers', for the whole model."""

    library_name: ClassVar[str]
    adjustable: ClassVar[tuple[str, ...]] = ()  # by --mm-processor-kwargs

    token: int  # each takes one of the tower's embeddings
    placeholder: str  # the token that a chat template writes for an image, to be expanded
    written: str  # the placeholder, with what a template puts around it

    def __init__(
        self, config: Any, stored: Mapping[str, Any], adjusted: Mapping[str, Any], spell: Spell
    ) -> None:
        self.settings = {**stored, **adjusted, **self._fixed(config)}
        self.token = config.image_token_id
        self.placeholder = self.written = self._cell = spell(self.token)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "library"}

    @cached_property
    def library(self) -> Any:
        kind = getattr(importlib.import_module("transformers"), self.library_name)
        return kind.from_dict(deepcopy(self.settings))  # which it would change

    def read(self, image: jobs.Image, digest: bytes) -> Pixels:
        picture = decode(image.data)
        decoded_pixels = picture.width * picture.height
        if image.low_detail:
            picture.thumbnail(_LOW_DETAIL)
        return replace(self.resized(picture, digest), decoded_pixels=decoded_pixels)

    def resized(self, picture: Image.Image, digest: bytes) -> Pixels:
        """The tower does the rest, on its device, with `normalization`."""
        try:
            made = self.library(picture, do_rescale=False, do_normalize=False, return_tensors="np")
        except ValueError as error:
            size = f"{picture.width} x {picture.height}"
            raise BadImage(f"is {size} pixels, which this model refuses ({error})") from error
        pixel_values = made["pixel_values"].astype(np.uint8, copy=False)
        return Pixels(digest, *self._for_tower({**made, "pixel_values": pixel_values}))

    def largest(self) -> Pixels:
        """A blank square of about `max_tokens`."""
        side = math.isqrt(self.max_tokens) * self.cell_side
        return self.resized(Image.new("RGB", (side, side)), b"")

    @property
    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, what to multiply a byte by, and what to add then."""
        library = self.library
        mean, std = (library.image_mean, library.image_std) if library.do_normalize else (0, 1)
        gain = library.rescale_factor if library.do_rescale else 1
        return gain * np.ones(3) / std, -np.ones(3) * mean / std

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """Of one image."""

    @property
    @abstractmethod
    def cell_side(self) -> int:
        """In pixels."""

    @abstractmethod
    def expansion(self, pixels: Pixels) -> str:
        """What takes the place of the placeholder."""

    @abstractmethod
    def _fixed(self, config: Any) -> dict[str, Any]:
        """The settings that the tower's shapes decide, whatever the processor's file says."""

    @abstractmethod
    def _for_tower(self, made: Inputs) -> tuple[int, int, Inputs]:
        """The grid's rows and columns, and the tower's inputs."""


class QwenProcessor(Processor):
    library_name = "Qwen2VLImageProcessorPil"
    adjustable = ("min_pixels", "max_pixels", "size")

    def __init__(
        self, config: Any, stored: Mapping[str, Any], adjusted: Mapping[str, Any], spell: Spell
    ) -> None:
        super().__init__(config, stored, adjusted, spell)
        self.written = (
            spell(config.vision_start_token_id) + self._cell + spell(config.vision_end_token_id)
        )
        if adjusted.keys().isdisjoint(("max_pixels", "size")):
            self.settings["max_pixels"] = min(self.max_tokens, _USUAL_QWEN_TOKENS) * self._cell_area
            del self.library

    @property
    def max_tokens(self) -> int:
        return int(self.library.size.longest_edge) // self._cell_area  # that "edge" is an area

    @property
    def cell_side(self) -> int:
        return int(self.library.patch_size * self.library.merge_size)

    @property
    def _cell_area(self) -> int:
        return self.cell_side**2

    def expansion(self, pixels: Pixels) -> str:
        return self._cell * pixels.tokens

    def _fixed(self, config: Any) -> dict[str, Any]:
        vision = config.vision_config
        sizes = {name: getattr(vision, name) for name in ("patch_size", "temporal_patch_size")}
        return sizes | {"merge_size": vision.spatial_merge_size}

    def _for_tower(self, made: Inputs) -> tuple[int, int, Inputs]:
        _, rows, columns = (made["image_grid_thw"][0] // self.library.merge_size).tolist()
        return rows, columns, made


class Gemma3Processor(Processor):
    library_name = "Gemma3ImageProcessorPil"

    def __init__(
        self, config: Any, stored: Mapping[str, Any], adjusted: Mapping[str, Any], spell: Spell
    ) -> None:
        super().__init__(config, stored, adjusted, spell)
        self.placeholder = self.written = spell(config.boi_token_id)
        self._closing, self._side = (
            spell(config.eoi_token_id),
            math.isqrt(config.mm_tokens_per_image),
        )

    @property
    def max_tokens(self) -> int:
        return self._side**2

    @property
    def cell_side(self) -> int:
        return int(self.library.size.height) // self._side

    def expansion(self, pixels: Pixels) -> str:
        return f"\n\n{self.placeholder}{self._cell * pixels.tokens}{self._closing}\n\n"

    def _fixed(self, config: Any) -> dict[str, Any]:
        side = config.vision_config.image_size
        return {"size": {"height": side, "width": side}, "do_pan_and_scan": False}

    def _for_tower(self, made: Inputs) -> tuple[int, int, Inputs]:
        return self._side, self._side, {"pixel_values": made["pixel_values"]}


class Gemma4Processor(Processor):
    library_name = "Gemma4ImageProcessorPil"
    adjustable = ("max_soft_tokens",)

    def __init__(
        self, config: Any, stored: Mapping[str, Any], adjusted: Mapping[str, Any], spell: Spell
    ) -> None:
        super().__init__(config, stored, adjusted, spell)
        self._opening, self._closing = spell(config.boi_token_id), spell(config.eoi_token_id)

    @property
    def max_tokens(self) -> int:
        return int(self.library.max_soft_tokens)

    @property
    def cell_side(self) -> int:
        return int(self.library.patch_size * self.library.pooling_kernel_size)

    def expansion(self, pixels: Pixels) -> str:
        return self._opening + self._cell * pixels.tokens + self._closing

    def _fixed(self, config: Any) -> dict[str, Any]:
        names = "patch_size", "pooling_kernel_size"
        return {name: getattr(config.vision_config, name) for name in names}

    def _for_tower(self, made: Inputs) -> tuple[int, int, Inputs]:
        """Images go through the tower one at a time, so their padding is dropped."""
        pooling, places = self.library.pooling_kernel_size, made["image_position_ids"]
        columns, rows = ((places[0].max(axis=0) + 1) // pooling).tolist()
        patches = rows * columns * pooling**2
        kept = ("pixel_values", "image_position_ids")
        return rows, columns, {name: made[name][:, :patches] for name in kept}


class MistralProcessor(Processor):
    library_name = "PixtralImageProcessorPil"
    adjustable = ("size",)

    @property
    def max_tokens(self) -> int:
        return int(math.ceil(self.library.size.longest_edge / self.cell_side) ** 2)

    @property
    def cell_side(self) -> int:
        return int(self.settings["patch_size"])

    def expansion(self, pixels: Pixels) -> str:
        return "[IMG_BREAK]".join([self._cell * pixels.columns] * pixels.rows) + "[IMG_END]"

    def _fixed(self, config: Any) -> dict[str, Any]:
        """Sides are rounded up to whole patches, and the projector needs whole cells."""
        return {"patch_size": config.vision_config.patch_size * config.spatial_merge_size}

    def _for_tower(self, made: Inputs) -> tuple[int, int, Inputs]:
        rows, columns = (side // self.cell_side for side in made["pixel_values"].shape[2:])
        return rows, columns, {"pixel_values": made["pixel_values"]}


PROCESSORS: dict[str, type[Processor]] = {  # by `model_type`
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "mistral3": MistralProcessor,
}
