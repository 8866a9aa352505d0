import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from headrace_workers.checkpoint.gguf.choice import choose_model
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.errors import StartupError
from tests.gguf.support import SMALL, edited, loaded

CONTENT = SMALL.read_bytes()
PUBLISHED = [
    "README.md",
    "config.json",
    "imatrix_data.gguf",
    "mmproj-F16.gguf",
    *(f"Tiny-8B-{kind}.gguf" for kind in ("BF16", "F16", "Q4_K_M", "Q4_K_S", "UD-Q4_K_XL")),
    "Q8_0/Tiny-8B-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-8B-Q8_0-00002-of-00002.gguf",
]


def refusal(model):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(model)).tokenizer and loaded(model)
    return str(caught.value)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("q4_k_m", ["Tiny-8B-Q4_K_M.gguf"]),
        ("F16", ["Tiny-8B-F16.gguf"]),
        ("Q4_K_XL", ["Tiny-8B-UD-Q4_K_XL.gguf"]),
        ("Tiny-8B-BF16.gguf", ["Tiny-8B-BF16.gguf"]),
        ("Q8_0", PUBLISHED[-2:]),
    ],
)
def test_a_type_or_a_name_chooses_one_model(choice, expected):
    assert choose_model(PUBLISHED, choice, "some/repo") == expected


@pytest.mark.parametrize(("choice", "words"), [(None, "6 GGUF models"), ("Q4_K", "no GGUF model")])
def test_without_one_match_each_model_is_listed(choice, words):
    with pytest.raises(StartupError, match=words) as caught:
        choose_model(PUBLISHED, choice, "some/repo")
    listed = re.findall(r"^  some/repo:(.*)", str(caught.value), re.MULTILINE)
    assert sorted(listed) == ["BF16", "F16", "Q4_K_M", "Q4_K_S", "Q8_0", "UD-Q4_K_XL"]


def test_a_folder_with_several_models_takes_a_choice_too(tmp_path):
    for kind in ("Q4_0", "Q8_0"):
        (tmp_path / f"tiny.{kind}.gguf").write_bytes(CONTENT)
    assert f"{tmp_path}:Q8_0" in refusal(tmp_path)
    assert open_checkpoint(f"{tmp_path}:Q8_0").config.origin.endswith("tiny.Q8_0.gguf")


@pytest.mark.parametrize("size", [0, 3, 10, 100, 3000, 14_000, 100_000, len(CONTENT) - 64])
def test_a_truncated_file_says_so(size, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(CONTENT[:size])
    assert re.search(rf"cut.gguf is truncated.* {size:,} bytes", refusal(tmp_path))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DO'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\1\0\0\0" + CONTENT[8:], "version 1"),
        (b"GGUF\0\0\0\3" + CONTENT[8:], "big-endian"),
        (CONTENT[:24] + b"\xff" * 8 + CONTENT[32:], "truncated or damaged"),
    ],
    ids=["page", "pointer", "old", "big-endian", "vast length"],
)
def test_files_that_cannot_be_read(content, words, tmp_path):
    (tmp_path / "model.gguf").write_bytes(content)
    assert words in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"general.architecture": "mamba"}, 'the architecture "mamba"'),
        ({"general.type": "adapter"}, 'of the type "adapter"'),
        ({"gpt-oss.pooling_type": 3}, "a model for embeddings"),
        ({"gpt-oss.block_count": None}, '"gpt-oss.block_count" is missing'),
        ({"gpt-oss.block_count": 1}, "does not use"),
        ({"tokenizer.ggml.pre": "poro-chat"}, 'the pre-tokenizer "poro-chat"'),
        ({"tokenizer.ggml.pre": None}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, 'a tokenizer of the kind "rwkv"'),
    ],
)
def test_settings_that_cannot_be_served_are_named(settings, words, tmp_path):
    assert words in refusal(edited(SMALL, tmp_path / "model.gguf", settings))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (
            "blk.0.attn_q.weight",
            (np.zeros((64, 66), np.uint8), Type.IQ2_XXS),
            "IQ2_XXS (as in blk.",
        ),
        ("blk.0.novel.weight", (np.ones(4, np.float32), Type.F32), "the tensor blk.0.novel.weight"),
        ("blk.0.attn_q.weight", (np.zeros((8, 34), np.uint8), Type.Q8_0), "has shape [8, 32]"),
    ],
)
def test_tensors_that_cannot_be_served_are_named(name, tensor, words, tmp_path):
    file = edited(SMALL, tmp_path / "model.gguf", tensors=lambda own: own.update({name: tensor}))
    assert words in refusal(file)


def test_a_split_file_needs_all_its_parts_under_their_names(tmp_path):
    edited(SMALL, tmp_path / "model.gguf", split_max_tensors=30)
    first, second = sorted(tmp_path.iterdir())
    second.unlink()
    assert f"{second} is missing" in refusal(tmp_path)
    assert "is one of 2 parts" in refusal(first.rename(tmp_path / "model.gguf"))


def test_a_file_that_is_not_there():
    assert "There is no file" in refusal("absent.gguf")
