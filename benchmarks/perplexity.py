"""A model's perplexity under each way of rounding, through the engine, on a CPU.

The text is Python's own reference manual, as `pydoc_data` ships it: 16 evenly spaced windows of 512
tokens. It is technical English, and so differs a little between Python's versions.

    python -m benchmarks.perplexity [MODEL] [--modes int8,int4]
"""

import argparse
import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pydoc_data.topics import topics
from unittest.mock import patch

import torch

from headrace_kernels.elementwise.quantize_rows import Rounding, quantize_rows_reference
from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.quantize import MODES
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.model import weights
from headrace_workers.model.linear import EightBit
from headrace_workers.startup import planning
from headrace_workers.startup.loading import load_engine
from headrace_workers.text.vocabulary import Vocabulary

WINDOWS, LENGTH = 16, 512
# Activations and the cache are rounded as a GPU rounds them.
SETUPS = {
    "unquantized": {},
    **{mode: {"quantize": mode} for mode in MODES},
    "fp8-cache": {"fp8_cache": True},
    "fp8-w8a8": {"quantize": "fp8", "fp8_activations": True},
    "int4-a8": {"quantize": "int4", "fp8_activations": True},
    "int8-w8a16": {"quantize": "int8"},
    "int8-w8a8": {"quantize": "int8"},
}


def symmetric_int8(weight: torch.Tensor, *_: object) -> Quantized:
    """As W8A8 checkpoints hold their weights, but without the smoothing that most have had."""
    codes, scales = quantize_rows_reference(weight, Rounding(torch.int8))
    zeros, groups = torch.full((len(codes), 1), 128).byte(), torch.zeros(codes.shape[1]).long()
    return Quantized(Kind.INT8, codes.view(torch.uint8) ^ 128, scales.T, zeros, groups)


@contextmanager
def as_if_stored(setup: str) -> Iterator[None]:
    """No flag makes an int8 W8A8 model of an unquantized one."""
    with ExitStack() as patches:
        if setup.startswith("int8-w8"):
            patches.enter_context(patch.object(weights, "quantize", symmetric_int8))
        if setup == "int8-w8a8":
            chosen = EightBit(frozenset([Kind.INT8]))
            patches.enter_context(patch.object(planning, "choose_activations", lambda *_: chosen))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--modes", default=",".join(SETUPS))
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    tokens = Vocabulary(checkpoint.tokenizer).encode(
        "\n".join(topics.values()), add_special_tokens=False
    )
    for setup in args.modes.split(","):
        options = EngineOptions("cpu", step_tokens=LENGTH, **SETUPS[setup])
        with as_if_stored(setup):
            engine = load_engine(checkpoint, options).engine
        for window in range(WINDOWS):
            prompt = tokens[window * len(tokens) // WINDOWS :][:LENGTH]
            engine.add(Request(str(window), prompt, 0, score_prompt=True))
        scores = []
        while engine.busy:
            scores += [x.chosen for output in engine.step() for x in output.prompt_logprobs]
        print(f"{setup:12} {math.exp(-statistics.fmean(scores)):.3f}", flush=True)
        del engine  # so that two are never in memory together


if __name__ == "__main__":
    main()
