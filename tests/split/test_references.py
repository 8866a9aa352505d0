"""A split model passes the checks that a whole one does against other tools' logits."""

import pytest

from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.model.shard import CannotSplit, Shard
from headrace_workers.startup.planning import read_blueprint
from tests.engine import test_reference_checkpoints as whole
from tests.split.ranks import DEVICE, DTYPE, some_of
from tests.support.models import GGUF_REFERENCES, reference_checkpoints

REFERENCES = reference_checkpoints() + GGUF_REFERENCES
ON_TWO = [
    "gptq-4bit-g32-asym-actorder",
    "gptq-4bit-default-filename",  # its heads part in the middle of a group, and its MLP unevenly
    "gpt_oss-mxfp4",
    "gemma4-e",
    "qwen3_5-bf16",
    "bnb-int8-falcon40b",
    "deepseek_v3-bf16",
    "gemma4-moe",
    "qwen3_5_moe-fp8",
    "qwen3_5-q4_k_m",
]
ON_FOUR = ["llama3-rope-gqa-tied"]  # which has two KV heads


def skip_unless_it_divides(folder, size):
    try:
        read_blueprint(open_checkpoint(str(folder)).config, Shard(0, size))
    except CannotSplit as refusal:
        pytest.skip(f"{folder.name}: {refusal}")


def check_logits(folder):
    with pytest.MonkeyPatch.context() as patch:
        whole.test_logits_are_within_tolerance(folder, DEVICE, DTYPE, patch)


@some_of("folder", REFERENCES, *ON_TWO)
def test_two_ranks_match(folder, two_ranks):
    skip_unless_it_divides(folder, 2)
    two_ranks.run(check_logits, folder)


@some_of("folder", REFERENCES, *ON_FOUR)
def test_four_ranks_match(folder, four_ranks):
    skip_unless_it_divides(folder, 4)
    four_ranks.run(check_logits, folder)
