"""A prompt with images has transformers' logits, however it is scheduled."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch
import transformers

from headrace_queue.jobs import ChatWithImages, Image, Job, Settings
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.model.towers import Tower
from headrace_workers.startup.loading import image_trial, load_engine
from headrace_workers.text.codec import Codec
from tests.adapters.support import engine_with
from tests.adapters.test_engine import adapt
from tests.images.support import (
    DEVICE,
    DTYPE,
    picture,
    saved,
    seeing_gemma,
    seeing_qwen,
    shared_family,
    text_part,
)
from tests.support.clients import user
from tests.support.models import run, tokens_of

MAKERS = {
    "qwen3_5": seeing_qwen,
    "gemma4-e": seeing_gemma,
    "gemma4-bidirectional": lambda to: seeing_gemma(to, use_bidirectional_attention="vision"),
}
SHARED_MODELS = ["qwen3_5_moe-bf16", "gemma3-bf16", "mistral3-bf16"]
TOLERANCE = {"float32": 2e-3, "float16": 0.2}[DTYPE]
PICTURES = [picture(1, 150, 100), picture(2, 70, 190)]
IMAGE = {"type": "image"}


class Subject:
    def __init__(self, folder):
        self.folder, self.codec = folder, Codec(FolderCheckpoint(folder))
        loaded = self.load()
        self.limits, self.processor = loaded.engine.limits, loaded.images
        self.codec.see(self.processor)

    def load(self, **options):
        sizes = {"cache_tokens": 1024, "max_sequences": 4} | options
        return load_engine(FolderCheckpoint(self.folder), EngineOptions(DEVICE, DTYPE, **sizes))

    def request(self, pictures, id="one", max_tokens=12):
        parts = [part for _ in pictures for part in (text_part("and the wheel"), IMAGE)]
        messages = json.dumps([user([*parts, text_part("which is on the mill")])]).encode()
        chat = ChatWithImages(messages, images=[Image(saved(each)) for each in pictures])
        settings = Settings(max_tokens, temperature=0, ignore_eos=True, logprobs=0)
        return self.codec.prepare(Job(id, chat, settings, 0), id, self.limits).request


@pytest.fixture(scope="module", params=[*MAKERS, *SHARED_MODELS])
def subject(request, tmp_path_factory):
    make = MAKERS.get(request.param)
    return Subject(make(tmp_path_factory.mktemp("m")) if make else shared_family(request.param))


def reference_logprobs(subject, pictures, ids, model=None):
    """The pictures go through the whole of transformers' processor, as one batch."""
    checkpoint, kind = FolderCheckpoint(subject.folder), type(subject.processor.library)
    settings = dict(checkpoint.image_processor.values)
    if "Pixtral" in kind.__name__:
        settings["patch_size"] *= 2
    made = kind.from_dict(settings)(pictures, return_tensors="pt")
    inputs = {name: x for name, x in made.items() if not name.startswith("num_")}
    ids = torch.tensor([ids])
    types = {"gemma3": "token_type_ids", "mistral3": None}.get(
        checkpoint.config.text("model_type"), "mm_token_type_ids"
    )
    if types:
        inputs[types] = (ids == subject.processor.token).int()
    auto = transformers.AutoModelForImageTextToText
    with torch.no_grad():
        model = model or auto.from_pretrained(subject.folder, dtype=torch.float32)
        return model(input_ids=ids, **inputs).logits[0].log_softmax(-1)


def logprobs_of(outputs):
    return [entry.chosen for output in outputs for entry in output.logprobs or ()]


def test_the_logits_are_transformers_own_with_any_size_of_step(subject):
    request = subject.request(PICTURES)
    [outputs] = run(subject.load().engine, request)
    answer = tokens_of(outputs)
    rows = reference_logprobs(subject, PICTURES, [*request.prompt, *answer[:-1]])[-len(answer) :]
    expected = pytest.approx(rows.max(-1).values.tolist(), abs=TOLERANCE)
    assert logprobs_of(outputs) == expected

    # Beside a decode, a step of two tokens leaves one row for the prompt.
    for step_tokens in (2, 11):
        engine = subject.load(step_tokens=step_tokens).engine
        _, outputs = run(engine, Request("text", [5, 6], 20), request)
        assert logprobs_of(outputs) == expected


def test_the_same_image_hits_and_another_of_its_size_never_does(subject):
    engine, first = subject.load().engine, subject.request(PICTURES)
    other = subject.request([PICTURES[0], picture(3, *PICTURES[1].size)])
    assert other.prompt == first.prompt
    [expected], [alone] = run(engine, first), run(subject.load().engine, other)

    [again], [after] = run(engine, first), run(engine, other)
    assert again[0].cached_tokens >= len(first.prompt) - 16
    assert after[0].cached_tokens <= other.images[1].start
    assert logprobs_of(again) == pytest.approx(logprobs_of(expected), abs=TOLERANCE)
    assert logprobs_of(after) == pytest.approx(logprobs_of(alone), abs=TOLERANCE)
    assert logprobs_of(after) != pytest.approx(logprobs_of(expected), abs=TOLERANCE)

    [as_text] = run(engine, replace(first, images=()))
    assert as_text[0].cached_tokens <= first.images[0].start


def test_sharing_steps_preemption_and_resuming_change_nothing(subject):
    requests = [
        replace(subject.request([picture(n)], str(n), max_tokens=24), tenant=str(n % 2))
        for n in range(3)
    ]
    plain = subject.load(speculate=False).engine
    expected = [tokens_of(run(plain, request)[0]) for request in requests]

    cramped = subject.load(max_sequences=2, step_tokens=24).engine
    found = {request.id: [] for request in requests}
    cramped.add(replace(requests[0], idle=True))
    for step in count():
        for request in requests[1:] if step == 2 else ():
            cramped.add(request)
        for output in cramped.step():
            found[output.id] += output.tokens
        if not cramped.busy:
            break
    assert (list(found.values()), cramped.load.preemptions) == (expected, 1)

    resumed = replace(requests[0], generated=expected[0][:7], cache_salt=b"elsewhere")
    assert tokens_of(run(plain, resumed)[0]) == expected[0][7:]


def test_many_images_and_the_largest_of_warm_up(subject):
    many = subject.request([picture(n, 40, 40) for n in range(10)], max_tokens=2)
    (largest,) = image_trial(subject.processor, subject.limits)
    assert largest.images[0].pixels.tokens > 0.9 * subject.processor.max_tokens
    engines = (subject.load(step_tokens=tokens).engine for tokens in (1024, 50))
    whole, in_pieces = (run(engine, many, largest) for engine in engines)
    assert [outputs[-1].finish for outputs in whole] == ["length"] * 2
    assert logprobs_of(whole[0]) == pytest.approx(logprobs_of(in_pieces[0]), abs=TOLERANCE)


@pytest.mark.parametrize("subject", ["qwen3_5"], indirect=True)
def test_the_tower_sees_each_image_once_while_many_keys_prefill(subject, monkeypatch):
    requests = [
        replace(subject.request([picture(n, 256, 256)], str(n), max_tokens=2), tenant=str(n))
        for n in range(4)
    ]
    plain, engine = subject.load().engine, subject.load(step_tokens=64).engine
    expected = [logprobs_of(run(plain, request)[0]) for request in requests]
    seen, embed = [], Tower.embed
    monkeypatch.setattr(Tower, "embed", lambda tower, x: seen.append(x) or embed(tower, x))
    for outputs, own in zip(run(engine, *requests), expected, strict=True):
        assert logprobs_of(outputs) == pytest.approx(own, abs=TOLERANCE)
    assert len(seen) == len(requests)


@pytest.mark.parametrize("subject", ["qwen3_5"], indirect=True)
def test_an_adapter_and_images_work_in_one_request(subject, tmp_path):
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText
    merged = auto.from_pretrained(subject.folder, dtype=torch.float32)
    folder = adapt(merged, tmp_path / "adapter", leaving=["visual"])
    engine, adapter = engine_with(subject.folder, folder, device=DEVICE, dtype=DTYPE)
    plain = subject.request(PICTURES, max_tokens=4)
    both = run(engine, plain, replace(plain, id="adapted", adapter=adapter))
    for outputs, model in zip(both, (None, merged), strict=True):
        answer = tokens_of(outputs)
        rows = reference_logprobs(subject, PICTURES, [*plain.prompt, *answer[:-1]], model)
        expected = rows[-len(answer) :].max(-1).values.tolist()
        assert logprobs_of(outputs) == pytest.approx(expected, abs=TOLERANCE)
    assert logprobs_of(both[0]) != pytest.approx(logprobs_of(both[1]), abs=TOLERANCE)
