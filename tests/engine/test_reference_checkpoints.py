"""Checkpoints that other tools wrote give the logits that those tools and transformers give."""

import pytest
import torch
from safetensors.torch import load_file

from headrace_kernels.runtime.gpu import capability_of
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.engine.sampler import Sampler
from headrace_workers.model.decoder import Decoder
from headrace_workers.startup.loading import load_engine
from tests.support.models import GGUF_REFERENCES, generate, reference_checkpoints, run

TOLERANCES = {"float32": (1e-3, 1e-4), "float16": (0.2, 0.01), "bfloat16": (1.2, 0.05)}
SETUPS = [("cpu", dtype) for dtype in TOLERANCES]
if torch.cuda.is_available():
    SETUPS += [("cuda", "float16")] + [("cuda", "bfloat16")] * (capability_of(0) >= 80)


def assert_within(found, expected, dtype):
    most, relative = TOLERANCES[dtype]
    difference = torch.stack(found) - expected
    assert difference.abs().max() <= most
    assert difference.norm() / expected.norm() <= relative


@pytest.mark.parametrize(("device", "dtype"), SETUPS)
@pytest.mark.parametrize(
    "folder", reference_checkpoints() + GGUF_REFERENCES, ids=lambda path: path.name
)
def test_logits_are_within_tolerance(folder, device, dtype, monkeypatch):
    if (folder.name, dtype) == ("qwen3_moe-q4_k_m", "bfloat16"):
        pytest.skip("one of its experts is chosen by 0.06, which bfloat16's rounding overturns")
    expected = load_file(folder / "expected.safetensors")
    prompt, greedy = expected["input_ids"].tolist(), expected["greedy_ids"].tolist()
    sizes = {"max_sequences": 4, "step_tokens": 20, "cache_tokens": 512}
    options = EngineOptions(device, dtype, **sizes, weight_only=True, speculate=False)
    engine = load_engine(open_checkpoint(str(folder)), options).engine

    seen, draw = [], Sampler.draw

    def watching(self, logits, *rest):
        seen.extend(logits.to("cpu", copy=True))
        return draw(self, logits, *rest)

    monkeypatch.setattr(Sampler, "draw", watching)
    [answer] = generate(engine, [prompt], 16)
    if dtype == "bfloat16":  # its rounding may change a choice, so each is given
        seen.clear()
        for count in range(16):
            run(engine, Request("forced", prompt, count + 1, generated=greedy[:count]))
    else:
        assert answer == greedy
    assert_within(seen, expected["greedy_logits"], dtype)

    # Under longrope a short prompt has other rotations, so its rows come from scoring the whole.
    positions, long_from = expected["logit_positions"].tolist(), engine.limits.long_from or 0
    early = [position for position in positions if position + 1 < long_from]
    seen.clear()
    if early:
        seen += scored_logits(engine, prompt, monkeypatch)[early]
    for position in positions[len(early) :]:
        generate(engine, [prompt[: position + 1]], 1)
    assert_within(seen, expected["logits"], dtype)

    if "short_logits" in expected:
        seen.clear()
        for length in range(long_from - len(expected["short_logits"]), long_from):
            generate(engine, [prompt[:length]], 1)
        assert_within(seen, expected["short_logits"], dtype)


def scored_logits(engine, prompt, monkeypatch):
    found, logits = [], Decoder.logits

    def watching(self, hidden):
        result = logits(self, hidden)
        found.append(result.to("cpu", copy=True))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", watching)
        run(engine, Request("scored", prompt, 0, logprobs=0, score_prompt=True))
    return torch.cat(found)
