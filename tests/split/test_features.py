"""What a whole model does beside plain text, a split one does too."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from headrace_kernels.gemm.quantized import Kind
from headrace_workers.engine.interface import Request
from headrace_workers.model import linear
from headrace_workers.startup import planning
from tests.adapters import test_engine as adapters
from tests.checkpoint import test_w8a8 as w8a8
from tests.checkpoint.test_experts import block_fp8
from tests.checkpoint.test_made_by_transformers import PROMPT
from tests.engine import test_speculation as speculation
from tests.images import test_engine as images
from tests.images.support import seeing_qwen
from tests.split.ranks import DEVICE, DTYPE, some_of
from tests.support.models import HYBRID, run, small_engine, tokens_of


def check_draft_head(folder):
    with pytest.MonkeyPatch.context() as patch:
        speculation.test_the_draft_head_matches_its_reference(folder, DEVICE, DTYPE, patch)


@some_of("folder", speculation.WITH_HEADS, HYBRID.name)
def test_the_draft_head_matches_its_reference(folder, two_ranks):
    two_ranks.run(check_draft_head, folder)


def check_drafts():
    with pytest.MonkeyPatch.context() as patch:
        speculation.test_the_head_s_right_guesses_are_accepted(3, DEVICE, DTYPE, patch)


def test_the_draft_head_s_right_guesses_are_accepted(two_ranks):
    two_ranks.run(check_drafts)


@some_of("base", adapters.REFERENCES, "gptq-4bit-g128-sym", "falcon40b-style")
def test_adapters_give_peft_s_logits(base, two_ranks):
    check = adapters.test_each_request_of_a_step_gets_the_logits_of_its_own_adapter
    two_ranks.run(check, base, DEVICE, DTYPE)


def check_merged_adapter(tmp_path):
    own = tmp_path / str(dist.get_rank())
    own.mkdir()
    adapters.test_one_for_a_text_model_fits_the_multimodal_checkpoint_of_a_hybrid(DEVICE, own)


def test_an_adapter_on_every_layer_of_a_hybrid_does_what_merging_it_would(two_ranks, tmp_path):
    two_ranks.run(check_merged_adapter, tmp_path)


def logprobs(folder, options):
    engine = small_engine(folder, device=DEVICE, dtype=DTYPE, **options)
    [[output]] = run(engine, Request("scored", PROMPT, 0, logprobs=0, score_prompt=True))
    return [entry.chosen for entry in output.prompt_logprobs]


@pytest.mark.parametrize("mode", ["int4", "int8", "fp8"])
def test_weights_that_are_quantized_at_load_are_the_same_as_on_one_rank(mode, two_ranks):
    options = {"quantize": mode, "weight_only": True}
    expected = pytest.approx(logprobs(HYBRID, options), abs=1e-3 if DEVICE == "cpu" else 0.1)
    assert two_ranks.run(logprobs, HYBRID, options) == expected


def logprobs_in_w8a8(folder):
    both = linear.EightBit(frozenset([Kind.FP8, Kind.INT8]))
    with (
        mock.patch.object(planning, "choose_activations", return_value=both),
        mock.patch.object(linear, "w8a8_gemm", wraps=linear.w8a8_gemm) as gemm,
    ):
        found = logprobs(folder, {})
    return found, {tuple(call.args[1].codes.shape) for call in gemm.call_args_list}


@pytest.mark.skipif(DEVICE == "cuda" and not w8a8.HAS_FP8, reason="the card has no FP8")
@pytest.mark.parametrize("form", [block_fp8, w8a8.symmetric_int8])
def test_8_bit_activations_cost_what_they_do_on_one_rank(form, two_ranks, tmp_path):
    _, folder = w8a8.write(tmp_path, form, {"quant_method": "compressed-tensors"})
    plain = torch.tensor(logprobs(folder, {"weight_only": True}))
    whole, _ = logprobs_in_w8a8(folder)
    split, shapes = two_ranks.run(logprobs_in_w8a8, folder)
    assert {(768, 512), (1024, 512), (512, 512)} <= shapes  # half of qkv, gate and up, and down
    whole_cost, split_cost = ((torch.tensor(x) - plain).abs().mean() for x in (whole, split))
    assert split_cost < 1.5 * whole_cost


def answer_to_pictures(folder):
    subject = images.Subject(folder)
    [outputs] = run(subject.load(step_tokens=11).engine, subject.request(images.PICTURES))
    return tokens_of(outputs), images.logprobs_of(outputs)


def test_images_give_transformers_logits(two_ranks, tmp_path):
    subject = images.Subject(seeing_qwen(tmp_path))
    answer, found = two_ranks.run(answer_to_pictures, subject.folder)
    ids = [*subject.request(images.PICTURES).prompt, *answer[:-1]]
    rows = images.reference_logprobs(subject, images.PICTURES, ids)[-len(answer) :]
    assert found == pytest.approx(rows.max(-1).values.tolist(), abs=images.TOLERANCE)
