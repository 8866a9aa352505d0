"""We read GGUF as the real llama.cpp writes and runs it. `scripts/test-llama-cpp` runs this."""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.gguf.header import read_header
from headrace_workers.checkpoint.gguf.tokenizer import tokenizer_of
from headrace_workers.engine.interface import Request
from headrace_workers.text.vocabulary import Vocabulary
from tests.engine import test_reference_checkpoints as references
from tests.gguf.support import edited, loaded
from tests.support.models import SMOL, downloaded, reference_checkpoints, run

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
pytestmark = pytest.mark.skipif(not SOURCE.name, reason="run scripts/test-llama-cpp")

MANUAL = "\n".join(topics.values()).strip()
# It has no "</s>". That is a plain token of Qwen's, which llama.cpp alone matches whole.
AWKWARD = (
    "  it's THEY'RE 1234567 ½ 3.14\r\n\r\n\t\tcafé cafe\u0301 नमस्ते 水车 🦙👩‍🔬   \n\n\n"
    "<|im_start|>user\nHelloWorld/x <s> a<s>b <|endoftext|><bos>      end  ."
)
CONVERTIBLE = {
    *("llama3-rope-gqa-tied", "mixtral-bf16", "qwen2-bias", "qwen3-qknorm", "qwen3_moe-bf16"),
    *("qwen3_5-bf16", "qwen3_5_moe-bf16", "gemma4-bf16", "gemma4-e", "gemma4-moe"),
    *("gpt_oss-bf16", "gpt_oss-mxfp4"),
}
WINDOWS, LENGTH = 16, 512


def output_of(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def vocabulary_of(file):
    settings = read_header(file, file.name, str(file)).settings
    return Vocabulary(tokenizer_of(Config(settings, str(file))))


def assert_same_tokens(file, scratch):
    vocabulary = vocabulary_of(file)
    for text in (AWKWARD, MANUAL):
        (scratch / "text").write_bytes(text.encode())
        flags = "--file", scratch / "text", "--ids", "--no-escape", "--log-disable"
        expected = json.loads(output_of("llama-tokenize", "--model", file, *flags).splitlines()[0])
        assert vocabulary.encode(text, add_special_tokens=True) == expected


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    whole, quantized = folder / "smol-F16.gguf", folder / "smol-Q4_K_M.gguf"
    converter = sys.executable, SOURCE / "convert_hf_to_gguf.py"
    output_of(*converter, downloaded(SMOL), "--outfile", whole, "--outtype", "f16")
    output_of("llama-quantize", whole, quantized, "Q4_K_M")
    return quantized


def test_smollm_tokenizes_alike(smol, tmp_path):
    assert_same_tokens(smol, tmp_path)


@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder", "refact"]
)
def test_real_vocabularies_tokenize_alike(name, tmp_path):
    assert_same_tokens(SOURCE / "models" / f"ggml-vocab-{name}.gguf", tmp_path)


@pytest.mark.parametrize("name", ["gpt-4o", "tekken", "smaug-bpe"])
def test_other_pre_tokenizers_split_alike(name, tmp_path):
    source, settings = SOURCE / "models/ggml-vocab-gpt-2.gguf", {"tokenizer.ggml.pre": name}
    assert_same_tokens(edited(source, tmp_path / "vocabulary.gguf", settings), tmp_path)


def test_smollm_has_the_same_perplexity(smol, tmp_path):
    """llama.cpp scores the second half of each window."""
    (tmp_path / "text").write_text(MANUAL)
    flags = "--file", tmp_path / "text", "--ctx-size", LENGTH, "--chunks", WINDOWS, "--no-escape"
    report = output_of("llama-perplexity", "--model", smol, *flags)
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1])

    tokens, engine = vocabulary_of(smol).encode(MANUAL, True), loaded(smol).engine
    scores = []
    for start in range(0, WINDOWS * LENGTH, LENGTH):
        request = Request(str(start), tokens[start : start + LENGTH], 0, score_prompt=True)
        (outputs,) = run(engine, request)
        scores += [own.chosen for x in outputs for own in x.prompt_logprobs][LENGTH // 2 :]
    found = math.exp(-statistics.fmean(scores))
    print(f"llama.cpp {expected:.4f}, Headrace {found:.4f}")
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "folder",
    [folder for folder in reference_checkpoints() if folder.name in CONVERTIBLE],
    ids=lambda path: path.name,
)
def test_a_converted_reference_keeps_its_logits(folder, tmp_path, monkeypatch):
    converter = sys.executable, Path(__file__).with_name("convert_with_llama_cpp.py")
    output_of(*converter, SOURCE, folder, tmp_path / "model.gguf")
    shutil.copy(folder / "expected.safetensors", tmp_path)
    references.test_logits_are_within_tolerance(tmp_path, "cpu", "float32", monkeypatch)
