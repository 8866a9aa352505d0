"""How many ranks a worker has, and which devices they take."""

import re
from dataclasses import replace

import pytest
import torch

from headrace import devices
from headrace.on_demand.catalog import _parse, read_catalog
from headrace.options import DemandFlags
from headrace.process import CommandFailed
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.splitting import fewest_ranks, plan_ranks
from tests.support.clients import headrace
from tests.support.models import CHECKPOINTS, DENSE

TWO_KV_HEADS = CHECKPOINTS / "gptq-4bit-g128-sym"


def divided(flags, gpus, monkeypatch):
    monkeypatch.setattr(devices, "_COUNT_GPUS", f"print({gpus})")
    return [each.device for each in devices.divide_devices(str(DENSE), _parse(flags.split()))]


@pytest.mark.parametrize(
    ("flags", "gpus", "workers"),
    [
        ("", 0, [None]),
        ("", 1, [None]),
        ("", 2, ["cuda:0", "cuda:1"]),
        ("--sharded False", 2, ["cuda:0", "cuda:1"]),
        ("--device cuda:1", 3, ["cuda:1"]),
        ("-tp 2", 5, ["cuda:0,cuda:1", "cuda:2,cuda:3"]),
        ("--sharded true", 3, ["cuda:0,cuda:1,cuda:2"]),
        ("--sharded true --num-shard 2", 3, ["cuda:0,cuda:1"]),
        ("--device cuda:3,cuda:1", 4, ["cuda:3,cuda:1"]),
        ("--tensor-parallel-size 2 --device cpu", 4, ["cpu,cpu"]),
    ],
)
def test_gpus_are_divided_into_workers(flags, gpus, workers, monkeypatch):
    assert divided(flags, gpus, monkeypatch) == workers


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 4", "needs 4 GPUs, and the driver shows 2"),
        ("-tp 2 --sharded false", "size 2 and --sharded false ask for different numbers"),
        ("-tp 2 --device cuda:1", "a device for each rank"),
        ("-tp 1 --sharded true", "contradict"),
    ],
)
def test_what_cannot_be_divided_is_refused(flags, words, monkeypatch):
    with pytest.raises(CommandFailed, match=words):
        divided(flags, 2, monkeypatch)


def test_a_model_on_demand_is_not_split():
    with pytest.raises(CommandFailed, match="a model on demand runs on one device"):
        read_catalog(["a", "b"], _parse(["-tp", "2"]), DemandFlags())


def cards(*free_bytes):
    return [
        Hardware(torch.device("cuda", index), "L4", 89, free)
        for index, free in enumerate(free_bytes)
    ]


def test_a_model_takes_the_fewest_cards_on_which_it_fits():
    checkpoint, options = FolderCheckpoint(TWO_KV_HEADS), EngineOptions(cache_tokens=20_000_000)
    [whole] = plan_ranks(checkpoint, cards(10**12), options)
    needed = whole.memory.weight_bytes + whole.memory.scratch_bytes + whole.memory.cache_bytes
    options = replace(options, max_sequences=256, step_tokens=8192)  # as on that large card
    sizes = [fewest_ranks(checkpoint, cards(*[free] * 4), options) for free in (needed, needed - 1)]
    assert sizes == [1, 2]
    assert fewest_ranks(checkpoint, cards(1, 1), options) == 1


def test_ranks_plan_for_the_card_with_the_least_room():
    checkpoint, options = FolderCheckpoint(DENSE), EngineOptions(max_sequences=4096)
    tight, roomy = 3 * 10**9, 80 * 10**9

    def blocks(*free_bytes):
        return [p.memory.cache_blocks for p in plan_ranks(checkpoint, cards(*free_bytes), options)]

    assert blocks(roomy, tight) == blocks(tight, tight) != blocks(roomy, roomy)


def test_doctor_shows_each_ranks_plan():
    report = headrace("doctor", DENSE, "--device", "cpu", "-tp", 2).stdout
    assert re.findall(r"rank (\d), cpu +weights .* cache", report) == ["0", "1"], report
