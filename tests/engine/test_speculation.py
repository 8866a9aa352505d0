"""Drafts change no token, whatever they are."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from harness.cheap_worker import expected_tokens
from headrace_queue.jobs import Chat, Guide, Job, Settings, TokenIds
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine import speculation
from headrace_workers.engine.interface import Request, Sampling
from headrace_workers.engine.speculation import Speculator
from headrace_workers.model.linear import Linear
from headrace_workers.model.parts.draft_head import Mtp
from headrace_workers.text.codec import Codec
from tests.cache.audit import LAYOUTS, audited_engine
from tests.engine.test_reference_checkpoints import SETUPS, assert_within
from tests.support.drafting import ACCURACIES, drafting
from tests.support.models import (
    GEMMA,
    HYBRID,
    LONGROPE,
    MIXTURE,
    TINY,
    edited_copy,
    reference_checkpoints,
    run,
    small_engine,
    tokens_of,
)
from tests.support.traffic import LONGEST, assert_serves, traffic

WITH_HEADS = [
    folder
    for folder in reference_checkpoints()
    if "mtp_logits" in load_file(folder / "expected.safetensors")
]
SAMPLERS = [
    {"temperature": 0},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 2},
    {"temperature": 0, "frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.3},
    {"temperature": 1.0, "logit_bias": {70: 9.0, 71: 9.0}, "frequency_penalty": 0.5},
]
RULES = [
    {},
    {"logprobs": 2},
    {"stop_token_ids": list(range(100, 130))},
    {"stop_token_ids": list(range(60, 400)), "min_tokens": 9},
    {"guide": Guide("regex", "([a-f]{2,4}[0-9] ){3,5}")},
    {"guide": Guide("json", '{"type": "array", "items": {"type": "boolean"}}'), "logprobs": 0},
    {"guide": Guide("grammar", 'start: word "!" /[0-9]{9}/\nword[max_tokens=6]: /[a-z]+/')},
    {"allowed_token_ids": [70, 71, 72], "bad_words": ["de", "edd"]},
]


@pytest.mark.parametrize("kind", LAYOUTS)
@settings(max_examples=40)
@given(
    traffic(8),
    st.sampled_from([*ACCURACIES.values()]),
    st.sampled_from([0, 1, 3, 40]),
    st.integers(1, 6),
    st.integers(1, 70),
)
def test_no_draft_is_ever_read_from_the_cache(kind, arrivals, accuracy, spare, slots, budget):
    blocks = LAYOUTS[kind].blocks_to_run(LONGEST, budget) + spare
    with drafting(expected_tokens, accuracy, seed=budget):
        engine = audited_engine(kind, blocks, slots, budget, LONGEST, drafts=7)
        assert_serves(engine, arrivals, expected_tokens)


@cache
def codec_of(folder):
    return Codec(FolderCheckpoint(folder))


def random_jobs(seed):
    choose = random.Random(seed)
    common = choose.choices(range(5, 500), k=20)
    for number, rules in enumerate(choose.sample(RULES, len(RULES))):
        prompt = common[: choose.choice([0, 20])] + choose.choices(range(5, 500), k=1 + number)
        chosen = Settings(max_tokens=choose.randint(20, 40), **choose.choice(SAMPLERS), **rules)
        yield Job(str(number), TokenIds(prompt), chosen, 0)


def answers(folder, engine, jobs):
    requests = [codec_of(folder).prepare(job, job.id, engine.limits).request for job in jobs]
    found = []
    for outputs in run(engine, *requests):
        logprobs = [entry.chosen for output in outputs for entry in output.logprobs or ()]
        found.append((tokens_of(outputs), outputs[-1].finish, pytest.approx(logprobs, abs=1e-3)))
    return found


@pytest.mark.parametrize("drafter", ACCURACIES)
@pytest.mark.parametrize("folder", [TINY, HYBRID, MIXTURE, GEMMA, LONGROPE], ids=lambda p: p.name)
def test_tokens_are_the_same_with_speculation_on_and_off(folder, drafter):
    seed = f"{folder.name} {drafter}"
    jobs = list(random_jobs(seed))
    plain = small_engine(folder)
    expected = answers(folder, plain, jobs)
    texts = [job.prompt.ids + tokens for job, (tokens, _, _) in zip(jobs, expected, strict=True)]

    def continuation(tokens, count):
        return next(text for text in texts if text[: len(tokens)] == tokens)[len(tokens) :]

    with drafting(continuation, ACCURACIES[drafter], seed):
        room = 96 + 16 * plain.load.state_blocks  # too little, so that some are preempted
        engine = small_engine(folder, speculate=True, cache_tokens=room, step_tokens=24)
        for _ in range(2):  # the second time, from what the first left in the prefix cache
            found = answers(folder, engine, jobs)
            assert [(t, f, p.expected) for t, f, p in found] == expected
    load = engine.load
    assert load.preemptions > 0
    assert load.free_blocks == load.total_blocks
    assert load.drafted_tokens > 100
    assert drafter == "wrong" or load.accepted_tokens > 50


def test_an_answer_that_ends_among_drafts_still_leaves_its_state_for_the_next_turn():
    prompt = list(range(40, 70))
    answer = tokens_of(*run(small_engine(HYBRID), Request("plain", prompt, 30)))
    text, ends = prompt + answer, frozenset([answer[12]])
    with drafting(lambda tokens, count: text[len(tokens) :], depth=7):
        engine = small_engine(HYBRID, speculate=True)
        said = prompt + tokens_of(*run(engine, Request("one", prompt, 30, end_tokens=ends)))
        [outputs] = run(engine, Request("two", text[: len(said) + 1], 5))
    assert outputs[0].cached_tokens == len(said)
    assert tokens_of(outputs) == text[len(said) + 1 :][:5]


@pytest.mark.parametrize(("device", "dtype"), [s for s in SETUPS if s[1] != "bfloat16"])
@pytest.mark.parametrize("folder", WITH_HEADS, ids=lambda path: path.name)
def test_the_draft_head_matches_its_reference(folder, device, dtype, monkeypatch):
    expected = load_file(folder / "expected.safetensors")
    text = torch.cat([expected["input_ids"], expected["greedy_ids"]]).tolist()
    options = {"device": device, "dtype": dtype, "step_tokens": 20, "weight_only": True}
    monkeypatch.setattr(Linear, "rough", lambda self, mode: self)  # as on a CPU
    engine, seen, logits = small_engine(folder, speculate=True, **options), [], Mtp.logits

    def watching(self, hidden):
        seen.append(logits(self, hidden)[0].cpu())
        return logits(self, hidden)

    monkeypatch.setattr(Mtp, "logits", watching)
    found = []
    with drafting(depth=1):
        for position in expected["logit_positions"].tolist():
            seen.clear()
            forced = Sampling(logit_bias={text[position + 1]: 1e4})
            request = Request("one", text[: position + 1], 3, forced, cache_salt=bytes(position))
            run(engine, replace(request, header_tokens=2))  # so that the prompt ends in a prefill
            found.append(seen[0])
    assert_within(found, expected["mtp_logits"], dtype)


@pytest.mark.parametrize(("device", "dtype"), [s for s in SETUPS if s[1] != "bfloat16"])
@pytest.mark.parametrize("depth", [1, 3])
def test_the_head_s_right_guesses_are_accepted(depth, device, dtype, monkeypatch):
    expected = load_file(HYBRID / "expected.safetensors")
    greedy, guesses = expected["greedy_ids"].tolist(), expected["mtp_greedy_ids"].tolist()
    engine = small_engine(HYBRID, speculate=True, device=device, dtype=dtype)
    monkeypatch.setattr(Speculator, "_search", lambda self, sequences: None)
    with drafting(depth=depth):
        [outputs] = run(engine, Request("one", expected["input_ids"].tolist(), 24))
    assert tokens_of(outputs)[:16] == greedy
    done, steps = 1, 0
    for output in outputs[1:]:
        if done < 15 and device == "cpu":
            assert (len(output.tokens) > 1) == (guesses[done - 1] == greedy[done])
        done, steps = done + len(output.tokens), steps + (done < 16)
    assert steps <= 11


@pytest.mark.parametrize(("device", "dtype"), [s for s in SETUPS if s[1] != "bfloat16"])
@pytest.mark.parametrize("folder", reference_checkpoints()[::4], ids=lambda path: path.name)
def test_drafts_give_the_reference_s_text(folder, device, dtype):
    expected = load_file(folder / "expected.safetensors")
    prompt, greedy = expected["input_ids"].tolist(), expected["greedy_ids"].tolist()
    with drafting(lambda tokens, count: greedy[len(tokens) - len(prompt) :], 0.8):
        engine = small_engine(folder, speculate=True, device=device, dtype=dtype, weight_only=True)
        request = Request("", prompt, 16)
        outputs = run(engine, *(replace(request, id=name) for name in "abc"))
    assert list(map(tokens_of, outputs)) == [greedy] * 3
    assert engine.load.accepted_tokens > 0


@pytest.mark.parametrize("idle", [False, True], ids=["a step ahead", "held back"])
def test_each_pass_of_the_head_reads_the_draft_before(idle, monkeypatch):
    engine, passes, forward = small_engine(HYBRID, speculate=True), [], Mtp.forward
    run(engine, Request("live", [5, 6], 1))  # so that idle steps are held back

    def watching(self, before, inputs, cache):
        hidden = forward(self, before, inputs, cache)
        position = int(inputs.batches[0].positions[0])
        passes.append((position, int(inputs.token_ids[0]), int(self.logits(hidden)[0].argmax())))
        return hidden

    monkeypatch.setattr(Mtp, "forward", watching)
    monkeypatch.setattr(speculation, "_LEAST_CHANCE", 0)
    monkeypatch.setattr(Speculator, "_search", lambda self, sequences: None)
    with drafting(depth=3):
        text = list(range(40, 70))
        text += tokens_of(*run(engine, Request("one", text[:], 24, idle=idle)))
    for step in (passes[:3], passes[3:6], passes[6:9]):
        positions, read, drafted = zip(*step, strict=True)
        assert positions == tuple(range(positions[0], positions[0] + 3))
        assert read == (text[positions[0]], *drafted[:2])


def test_a_draft_that_is_no_token_leaves_a_grammar_whole():
    engine, codec = small_engine(TINY), codec_of(TINY)
    job = Job("one", TokenIds([5]), Settings(guide=Guide("regex", "a+")), 0)
    constraint = codec.prepare(job, job.id, engine.limits).constraint
    [letter] = codec.vocabulary.encode("a", False)
    constraint.masks([constraint], [[letter, codec.grammars.vocab_size, letter]])
    assert constraint.advance(letter) is None


def test_a_predicted_token_that_the_model_lacks_is_left_out():
    codec, limits = codec_of(HYBRID), small_engine(HYBRID).limits
    chat = Chat(b'[{"role": "user", "content": "a"}]', prediction="a<|image_pad|>b")
    prepared = codec.prepare(
        Job("one", chat, Settings(), 0), "one", replace(limits, vocab_size=512)
    )
    assert prepared.request.prediction == codec.vocabulary.encode("ab", False)


def test_a_faulty_draft_head_is_left_out_with_a_warning(tmp_path, caplog):
    folder = edited_copy(HYBRID, tmp_path, lambda weights: weights.pop("mtp.fc.weight"))
    assert small_engine(HYBRID, speculate=True).limits.has_draft_head
    assert not small_engine(folder, speculate=True).limits.has_draft_head
    assert "lookup alone" in caplog.text
    assert "mtp.fc" in caplog.text
