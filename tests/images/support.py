"""Models that see, pictures to show them, and the parts that carry those."""

import base64
import io
import json
import random

import pytest
import torch
from PIL import Image

from tests.support.models import GEMMA, HYBRID, SHARED, edited_copy

DEVICE, DTYPE = ("cuda", "float16") if torch.cuda.is_available() else ("cpu", "float32")

QWEN_PROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.4, 0.5],
    "patch_size": 16,
    "size": {"shortest_edge": 4096, "longest_edge": 65536},
}


def with_processor(source, target, processor, **text_settings):
    """The committed checkpoints have towers, but no settings for their processors."""
    text = json.loads((source / "config.json").read_text())["text_config"] | text_settings
    edited_copy(source, target, text_config=text)
    (target / "preprocessor_config.json").write_text(json.dumps(processor))
    return target


def seeing_qwen(target):
    return with_processor(HYBRID, target, QWEN_PROCESSOR)


def seeing_gemma(target, **text_settings):
    return with_processor(GEMMA, target, {"max_soft_tokens": 70, "patch_size": 8}, **text_settings)


def shared_family(name):
    if not SHARED:
        pytest.skip("HEADRACE_TEST_SHARED is not set")
    return SHARED / "families" / name


def picture(seed, width=150, height=100):
    """Smooth, so that it survives resizing and compression."""
    coarse = Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72))
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(source, **fields):
    """From a file's bytes, or a URL."""
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def text_part(text):
    return {"type": "text", "text": text}
