"""SmolLM2's greedy answers in float32 are transformers' own, however they are scheduled."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace_workers.engine.interface import Request
from tests.support.models import (
    SMOL,
    downloaded,
    generate,
    reference_greedy,
    run,
    small_engine,
    tokens_of,
)

QUESTIONS = ["Why is the sky blue?", "Name three rivers.", "Write a long poem about a mill wheel."]
TOKENS = 20


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(downloaded(SMOL), dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOL))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def expected(reference, prompts):
    return [reference_greedy(reference, prompt, TOKENS) for prompt in prompts]


def test_alone_and_then_with_a_prefix_hit(prompts, expected):
    engine = small_engine(downloaded(SMOL))
    for cached in (0, 32):
        [outputs] = run(engine, Request("one", prompts[0], TOKENS))
        assert (tokens_of(outputs), outputs[0].cached_tokens) == (expected[0], cached)


def test_in_a_batch_with_chunked_prefill(prompts, expected):
    assert generate(small_engine(downloaded(SMOL), step_tokens=25), prompts, TOKENS) == expected


def test_after_preemption(prompts, expected):
    engine = small_engine(downloaded(SMOL), cache_tokens=112)
    assert generate(engine, prompts, TOKENS) == expected
    assert engine.load.preemptions > 0


def test_prompt_logprobs_over_several_chunks(reference, prompts):
    prompt, engine = prompts[0], small_engine(downloaded(SMOL), step_tokens=25)
    generate(engine, [prompt], 1)  # scoring must not take the hit that this leaves
    [[output]] = run(engine, Request("scored", prompt, 0, logprobs=2, score_prompt=True))
    with torch.no_grad():
        table = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    chosen = table[range(len(table)), prompt[1:]].tolist()
    assert [entry.chosen for entry in output.prompt_logprobs] == pytest.approx(chosen, abs=1e-3)
    assert [entry.top[0][0] for entry in output.prompt_logprobs] == table.argmax(-1).tolist()
    assert (output.tokens, output.finish) == ([], "length")
