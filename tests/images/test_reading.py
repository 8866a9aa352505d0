"""What reading a request's images may cost a worker."""

import json
import weakref

import pytest

from headrace_queue.jobs import ChatWithImages, Image, Job, Settings
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Limits
from headrace_workers.errors import BadRequest, Dropped
from headrace_workers.images import reader
from headrace_workers.startup.vision import plan_tower
from headrace_workers.text.codec import Codec
from tests.images.support import picture, saved, seeing_qwen
from tests.support.clients import user

LIMITS = Limits(4096, 1, 99, 528)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    """Its cache holds one image, and its processor would keep a megapixel."""
    checkpoint = FolderCheckpoint(seeing_qwen(tmp_path_factory.mktemp("m")))
    codec, options = Codec(checkpoint), EngineOptions(processor_settings='{"max_pixels": 1048576}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_CACHE_BYTES", 0)
        codec.see(plan_tower(checkpoint, checkpoint.tensors, options).processor)
    return codec


def job(count, *size, low_detail=False):
    images = [Image(saved(picture(seed, *size)), low_detail=low_detail) for seed in range(count)]
    messages = json.dumps([user([{"type": "image"}] * count)]).encode()
    return Job("", ChatWithImages(messages, images=images), Settings(), 0)


def test_low_detail_fits_512_pixels(codec):
    (image,) = codec.prepare(job(1, 1024, 768, low_detail=True), "", LIMITS).request.images
    assert (32 * image.pixels.columns, 32 * image.pixels.rows) == (512, 384)


def test_a_requests_pixels_are_limited_however_much_they_are_shrunk(codec, monkeypatch):
    monkeypatch.setattr(reader, "MAX_REQUEST_PIXELS", 2_000_000)
    assert len(codec.prepare(job(2, 1000, 1000, low_detail=True), "", LIMITS).request.images) == 2
    with pytest.raises(BadRequest, match=r"Up to image 3, .* 3,000,000 pixels, over the limit"):
        codec.prepare(job(4, 1000, 1000, low_detail=True), "", LIMITS)


def test_a_dropped_job_stops_between_images_and_its_other_choices_go_on(codec):
    with pytest.raises(Dropped):
        codec.prepare(job(3), "", LIMITS, iter([True, False]).__next__)
    assert len(codec.prepare(job(3), "", LIMITS).request.images) == 3


def test_choices_share_pixels_which_only_the_cache_keeps_once_they_end(codec):
    choices = [codec.prepare(job(2), "", LIMITS) for _ in range(2)]
    held = [weakref.ref(c.request.images[0].pixels.inputs["pixel_values"]) for c in choices]
    assert held[0]() is held[1]() is not None
    choices.clear()
    assert held[0]() is None
