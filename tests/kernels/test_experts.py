from dataclasses import replace

import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.experts import tiling
from headrace_kernels.experts.experts import Gating, PackedExperts, ReferenceExperts
from headrace_kernels.experts.route import Router, Rule, route, route_reference
from headrace_kernels.experts.stack import MixedFormats, Projected, Run, stack
from headrace_kernels.gemm.quantized import Kind
from tests.kernels.support import USUAL_KINDS, assert_close, needs_gpu, random_weight

RULES = {
    "softmax": Rule(8, 2),
    "over all": Rule(70, 4, normalizes=False),
    "gated shared": Rule(256, 8, shared=True, gates_shared=True),
    "groups": Rule(48, 6, sigmoid=True, scale=2.5, groups=4, top_groups=2, shared=True),
}


def random_router(rule):
    bias = torch.randn(rule.experts) / 4 if rule.sigmoid else None
    return Router(rule, bias, torch.rand(rule.experts) + 0.5)


@pytest.mark.parametrize(("rows", "tile_rows"), [(2, 1), (7, 8), (70, 8)])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_routing_lists_each_pair_once_under_its_expert(rule, rows, tile_rows, device):
    router, logits = random_router(rule), torch.randn(rows, rule.experts + 3)
    logits[:, 1] += 3  # so that one expert needs several tiles
    logits[-1] = torch.nan
    positions = torch.arange(rows, dtype=torch.int32)
    positions[-1] = -1
    stacked = rule.experts + rule.gates_shared
    chosen, weights = route_reference(logits[:-1], router)

    for _ in range(2):  # a launch must leave its counter fit for the next
        routing = route(runtime.gpu_of(logits), logits, positions, router, stacked, tile_rows)
        assert torch.equal(routing.chosen[:-1], chosen)
        torch.testing.assert_close(routing.weights[:-1], weights, rtol=1e-4, atol=1e-6)
        listed = [
            (pair, expert)
            for expert, first, count, _ in routing.tiles.tolist()
            for pair in routing.pairs[first : first + count].tolist()
        ]
        expected = [entry for entry in enumerate(chosen.flatten().tolist()) if entry[1] < stacked]
        assert sorted(listed) == expected
        assert routing.tiles[:, 2].max() <= tile_rows
        assert (routing.pairs >= 0).sum() == len(expected)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 0])
@pytest.mark.parametrize("rule", [RULES["over all"], RULES["groups"]], ids=["softmax", "groups"])
def test_any_logits_choose_distinct_real_experts(rule, value, device):
    logits = torch.full((2, rule.experts), float(value))
    routing = route(runtime.gpu_of(logits), logits, None, Router(rule), rule.experts, 1)
    chosen = set(routing.chosen[0, : rule.top].tolist())
    assert len(chosen) == rule.top
    assert chosen <= set(range(rule.experts))


def random_expert(kind, group, width, inner, dtype, shuffled=False, bias=False):
    def projected(outputs, inputs):
        if kind is None:
            weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        else:
            weight = random_weight(kind, outputs, inputs, group, shuffled)
            shrink = 2.0 ** -round(float((weight.dense().std() * inputs**0.5).log2()))
            weight = weight.times(shrink)
        return Projected(weight, torch.randn(outputs).to(dtype) if bias else None)

    gate, up = projected(inner, width), projected(inner, width)
    if shuffled:
        up = up._replace(weight=replace(up.weight, groups=gate.weight.groups))
    return Run(1, gate, up, projected(width, inner))


def check(runs, rule, dtype, row_counts, gating=None, favoured=None):
    router, gating = random_router(rule), gating or Gating("silu")
    packed = PackedExperts(stack(runs, dtype), router, gating)
    reference = ReferenceExperts(runs.__getitem__, len(runs), router, gating)
    listed = rule.top + (len(runs) > rule.experts)
    for rows in row_counts:
        x = torch.randn(rows, runs[0].gate.weight.shape[1]).to(dtype)
        logits = torch.randn(rows, rule.experts + 1)
        if favoured:
            logits[:, favoured] += 20
        found, expected = packed(x, logits, None)[0], reference(x.float(), logits, None)[0]
        assert_close(found[:, :listed], expected[:, :listed], roundings=12)


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        (None, 0),
        (Kind.FP4, 16),
        (Kind.FP4, 32),
        *((kind, 64) for kind in USUAL_KINDS if kind != Kind.FP4),
    ],
)
def test_every_kind_matches_the_reference(kind, group, dtype):
    runs = [random_expert(kind, group, 128, 64, dtype) for _ in range(3)]
    check(runs, Rule(3, 2), dtype, [5] + [1, 30, 300] * torch.cuda.is_available())


def test_each_tiling_with_a_shared_expert(device):
    runs = [random_expert(Kind.INT4, 128, 1152, 64, torch.float16) for _ in range(3)]
    rule = Rule(2, 1, shared=True, gates_shared=True)
    check(runs, rule, torch.float16, [2, 9, 17, 33, 70])


def test_all_tokens_on_one_expert_leave_the_others_empty(device):
    runs = [random_expert(Kind.INT4, 64, 128, 64, torch.float16) for _ in range(12)]
    check(runs, Rule(12, 1, shared=True), torch.float16, [41], favoured=[7])


@pytest.mark.parametrize(
    ("kind", "group", "shuffled"),
    [(None, 0, False), (Kind.INT4, 32, True), (Kind.FP4, 16, False), (Kind.AFFINE2, 16, False)],
)
def test_widths_that_miss_the_tiles_and_inputs_out_of_order(kind, group, shuffled, device):
    runs = [random_expert(kind, group, 112, 48, torch.float16, shuffled, True) for _ in range(3)]
    rows = [5] + [1, 200] * torch.cuda.is_available()
    check(runs, Rule(3, 2), torch.float16, rows, Gating("silu", limit=1.0))


def test_a_bias_that_only_some_layers_have(device):
    runs = [random_expert(None, 0, 64, 64, torch.float16, bias=n > 0) for n in range(3)]
    runs[1] = replace(runs[1], up=runs[1].up._replace(bias=None))
    check(runs, Rule(3, 3), torch.float16, [5])


def test_experts_of_different_formats_are_not_stacked():
    runs = [random_expert(kind, 64, 64, 64, torch.float16) for kind in (Kind.INT4, Kind.INT8)]
    with pytest.raises(MixedFormats):
        stack(runs, torch.float16)


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "group", "width", "inner", "rule"),
    [
        (Kind.FP4, 32, 2880, 2880, Rule(8, 4)),
        (Kind.INT4, 128, 2048, 512, Rule(64, 8, shared=True, gates_shared=True)),
        (Kind.FP8, 128, 2816, 704, Rule(16, 8)),
        (None, 0, 1024, 512, Rule(32, 8)),
        (Kind.AFFINE4, 32, 2048, 768, Rule(32, 8)),
        (Kind.CENTRED6, 16, 2048, 768, Rule(32, 8)),
    ],
    ids=["gpt-oss", "qwen", "gemma", "granite", "q4_k", "q6_k"],
)
def test_real_widths_at_every_tiling(kind, group, width, inner, rule, dtype):
    count = rule.experts + rule.shared
    runs = [random_expert(kind, group, width, inner, dtype, bias=True) for _ in range(count)]
    sizes = tiling.every_tile_rows(is_hopper=True)
    rows = [1, *(max(3, size * rule.experts // rule.top // 2) for size in sizes), 2500]
    check(runs, rule, dtype, rows, Gating("gelu_tanh"))
    check(runs, rule, dtype, [700], favoured=list(range(rule.top)))
