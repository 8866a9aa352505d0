"""Decoding a job's images, in a sandbox of their own so that no text waits behind them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from headrace_queue.jobs import Image, Job, images_of
from headrace_workers.engine.interface import Limits
from headrace_workers.errors import BadImage, BadRequest, Dropped
from headrace_workers.images.interface import Pixels
from headrace_workers.lru import SizedLru
from headrace_workers.text.isolation import Isolated
from headrace_workers.text.prompts import overflow_error

if TYPE_CHECKING:  # a model of text alone has no need of Pillow and numpy yet
    from headrace_workers.images.processors import Processor

MAX_REQUEST_PIXELS = 1 << 30  # 100 screenshots in 4K, or 21 photographs of 50 megapixels
_CACHE_BYTES = 512 << 20  # each turn of a conversation sends all its images again


class ImageReader:
    """Any thread may use it."""

    def __init__(self, processor: "Processor") -> None:
        self.processor = processor
        self._isolated = Isolated(_Preprocessor(processor))
        self._cache = SizedLru[Pixels](_CACHE_BYTES, lambda pixels: pixels.nbytes)

    def read(self, job: Job, limits: Limits, is_wanted: Callable[[], bool]) -> list[Pixels]:
        """A small file can hold a large image, so this stops at the first that passes a limit.

        Cached images count too, so that a request fares the same on every worker.
        """
        field, context = job.field_names.get("prompt", "prompt"), limits.max_total_tokens
        images, tokens, decoded = [], 0, 0
        for number, image in enumerate(images_of(job.prompt), 1):
            if not is_wanted():
                raise Dropped
            # With the salt, no key can tell from a reply's speed what another key has sent.
            digest = sha256(msgspec.msgpack.encode((job.cache_salt, image))).digest()
            call = partial(self._isolated.call, job.tenant, [field], image, digest, number, field)
            images.append(self._cache.get(digest, call))
            tokens += images[-1].tokens
            if tokens > context:
                finding = (
                    f"Up to image {number}, the images in {field} take {tokens} tokens. Send "
                    "fewer, or smaller ones."
                )
                raise overflow_error(context, finding, field)
            decoded += images[-1].decoded_pixels
            if decoded > MAX_REQUEST_PIXELS:
                message = (
                    f"Up to image {number}, the images in {field} have {decoded:,} pixels, over "
                    f"the limit of {MAX_REQUEST_PIXELS:,} in all. Send fewer, or smaller ones."
                )
                raise BadRequest(message, field, "too_large")
        return images


class _Preprocessor:
    """It is unpickled, and called, only in the sandbox."""

    def __init__(self, processor: "Processor") -> None:
        self._processor = processor

    def __setstate__(self, state: dict[str, "Processor"]) -> None:
        # transformers imports torch if it can, which would take each child seconds and 300 MB.
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        vars(self).update(state)
        self._processor.library  # noqa: B018 - so that no request waits for the import

    def __call__(self, image: Image, digest: bytes, number: int, field: str) -> Pixels:
        try:
            return self._processor.read(image, digest)
        except BadImage as finding:
            message = f"Image {number} in {field} {finding}."
            raise BadRequest(message, field, "invalid_image") from finding
