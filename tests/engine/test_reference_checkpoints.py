"""Checkpoints that other tools wrote give the logits that those tools and transformers give."""

import pytest
import torch
from safetensors.torch import load_file

from headrace_kernels.runtime.gpu import capability_of
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.engine.sampler import Sampler
from headrace_workers.startup.loading import load_engine
from tests.support.models import generate, reference_checkpoints, run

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
@pytest.mark.parametrize("folder", reference_checkpoints(), ids=lambda path: path.name)
def test_logits_are_within_tolerance(folder, device, dtype, monkeypatch):
    expected = load_file(folder / "expected.safetensors")
    prompt, greedy = expected["input_ids"].tolist(), expected["greedy_ids"].tolist()
    options = EngineOptions(device, dtype, max_sequences=4, step_tokens=20, cache_tokens=512)
    engine = load_engine(FolderCheckpoint(folder), options).engine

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

    seen.clear()
    for position in expected["logit_positions"].tolist():
        generate(engine, [prompt[: position + 1]], 1)
    assert_within(seen, expected["logits"], dtype)
