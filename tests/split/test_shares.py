"""What each rank holds, reads and plans for. No rank needs another for these."""

from unittest import mock

import pytest
import torch

from headrace_kernels.experts.experts import Gating
from headrace_kernels.experts.route import Router, Rule
from headrace_kernels.gemm.quantized import as_dense
from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.cut import Crop, Cut
from headrace_workers.checkpoint.experts import ExpertLayout
from headrace_workers.checkpoint.formats.layer import StoredLayer
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.model import shard
from headrace_workers.model.shard import CannotSplit, Shard
from headrace_workers.model.survey import Survey
from headrace_workers.model.weights import Loader
from headrace_workers.startup import loading
from headrace_workers.startup.planning import read_blueprint
from tests.checkpoint import test_experts as experts
from tests.split.ranks import some_of
from tests.support.models import (
    CHECKPOINTS,
    GGUF_REFERENCES,
    HYBRID,
    MIXTURE,
    generate,
    reference_checkpoints,
    small_engine,
)

CPU = torch.device("cpu")
ACT_ORDER = CHECKPOINTS / "gptq-4bit-g32-asym-actorder"


@pytest.mark.parametrize(
    ("width", "unit", "size", "widths"),
    [
        (28672, 128, 4, [7168] * 4),
        (2880, 64, 2, [1472, 1408]),
        (2880, 128, 4, [768, 768, 768, 576]),
        (128, 128, 4, [32] * 4),
    ],
)
def test_a_width_is_shared_in_whole_units(width, unit, size, widths):
    shares = [range(width)[Shard(rank, size).span(width, unit)] for rank in range(size)]
    assert [len(share) for share in shares] == widths
    assert [channel for share in shares for channel in share] == list(range(width))


def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do():
    with pytest.raises(CannotSplit, match=r"across 3 ranks.*4 heads.*: 1, 2, 4\.$"):
        read_blueprint(open_checkpoint(str(HYBRID)).config, Shard(0, 3))


def test_kv_heads_are_copied_where_there_are_fewer_than_ranks():
    config = open_checkpoint(str(ACT_ORDER)).config
    caches = [read_blueprint(config, Shard(0, size)).caches[0] for size in (1, 2, 4)]
    assert [cache.kv_heads for cache in caches] == [2, 1, 1]


def test_a_group_of_one_calls_its_collectives(monkeypatch):
    expected = generate(small_engine(MIXTURE), [[5, 6, 7]], 1)
    blueprint = read_blueprint(open_checkpoint(str(MIXTURE)).config, Shard(0, 1, mock.Mock()))
    reduce, gather = mock.Mock(), mock.Mock(side_effect=lambda out, x, group: out.copy_(x))
    monkeypatch.setattr(loading, "read_blueprint", lambda *_: blueprint)
    monkeypatch.setattr(shard.dist, "all_reduce", reduce)
    monkeypatch.setattr(shard, "_gather_into", gather)
    engine = small_engine(MIXTURE)
    reduce.reset_mock()
    gather.reset_mock()

    assert generate(engine, [[5, 6, 7]], 1) == expected
    assert (reduce.call_count, gather.call_count) == (1 + 2 * len(blueprint.mixers), 1)


def linear_layers(checkpoint):
    """One of each format and shape."""
    blueprint, found = read_blueprint(checkpoint.config), {}
    survey = Survey(checkpoint, checkpoint.headers, blueprint.naming, None)
    blueprint.build(survey, 1)
    tensors = Inventory(checkpoint.tensors, blueprint.naming)
    for projection in survey.adaptable:
        for name, outputs in projection.layers.items():
            settings = checkpoint.quantization
            layer = StoredLayer(tensors, settings, name, outputs, projection.inputs, CPU)
            found[formats.examine(layer).detail, outputs, projection.inputs] = layer
    return found.values()


def some_channels(length):
    shuffled = torch.randperm(length, generator=torch.Generator().manual_seed(0))
    run = torch.arange(length)
    return [run[length // 2 :], run[length // 3 : -1], shuffled[: length // 2]]


@pytest.mark.parametrize("folder", reference_checkpoints() + GGUF_REFERENCES, ids=lambda p: p.name)
def test_a_cut_reads_as_the_same_part_of_the_whole(folder):
    for layer in linear_layers(open_checkpoint(str(folder))):
        reading = formats.examine(layer)
        whole = as_dense(reading.read())
        cuts = [Cut(outputs=kept) for kept in some_channels(layer.outputs)]
        cuts += [Cut(inputs=kept) for kept in some_channels(layer.inputs)]
        for cut in cuts:
            crop = Crop(layer, reading, cut)
            found = crop.remaining().of(formats.examine(crop.of(layer)).read())
            assert torch.equal(as_dense(found), cut.of(whole))


@pytest.mark.parametrize("name", ["gptq-4bit-g128-sym", "qwen3_moe-modelopt-nvfp4", "qwen2-bias"])
def test_a_rank_reads_only_its_own_slices(name):
    def stored_values(layer):
        parts = filter(None, map(layer.find, ("weight", "qweight", "scales", "weight_scale")))
        return sum(stored.read().numel() for stored in parts)

    layers = linear_layers(open_checkpoint(str(CHECKPOINTS / name)))
    layer = next(layer for layer in layers if layer.inputs == 256)
    for cut in Cut(outputs=torch.arange(layer.outputs // 2)), Cut(inputs=torch.arange(128, 256)):
        cropped = Crop(layer, formats.examine(layer), cut).of(layer)
        assert 2 * stored_values(cropped) == stored_values(layer)


@pytest.mark.parametrize("name", ["channelwise", "default-filename", "g32-asym-actorder"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_survey_foretells_the_bytes_that_a_rank_packs(name, rank, kernel_device):
    checkpoint = open_checkpoint(str(CHECKPOINTS / f"gptq-4bit-{name}"))
    blueprint, progress = read_blueprint(checkpoint.config, Shard(rank, 2)), []
    survey = Survey(checkpoint, checkpoint.headers, blueprint.naming, None)
    blueprint.build(survey, 1)

    loader = Loader(checkpoint, Naming(), None, kernel_device, torch.float16, progress.append)
    linears = [
        own
        for layer in blueprint.build(loader, 16)._layers
        for mixer, mlp in [(layer._mixer, layer._feed_forward)]
        for own in (mixer.qkv, mixer.output.linear, mlp.up, mlp.down.linear)
    ]
    weights = [segment.weight for own in linears for segment in own.segments]
    assert sum(own.codes.nbytes + own.scales.nbytes for own in weights) == survey.packed_bytes
    assert sum(progress) == survey.linear_values
    # Even with act-order, an MLP's second gemm has whole groups in order, and gathers nothing.
    assert all(down.segments[0].weight.order is None for down in linears[3::4])


@some_of("case", experts.CASES, "act-order", "stacked nvfp4")
def test_the_ranks_packed_experts_sum_to_the_whole(case, kernel_device, tmp_path):
    name = "model.layers.0.mlp.experts"
    whole = experts.write(tmp_path, *experts.CASES[case]).get_submodule(name)
    checkpoint = open_checkpoint(str(tmp_path / "stored"))
    loader = Loader(checkpoint, Naming(), None, kernel_device, torch.float16, int)
    layout = ExpertLayout(name, experts.COUNT, experts.WIDTH, experts.INNER)
    router = Router(Rule(experts.COUNT, experts.COUNT))
    x, logits = torch.randn(5, experts.WIDTH).half(), torch.randn(5, experts.COUNT)

    found = torch.zeros(x.shape)
    for rank in range(2):
        share = loader.experts(layout, router, Gating("silu"), Shard(rank, 2))
        parts, _ = share(x.to(kernel_device), logits.to(kernel_device), None)
        found += parts.float().sum(1).cpu()
    with torch.no_grad():
        expected = whole(x.float(), torch.arange(experts.COUNT).repeat(5, 1), logits.softmax(1))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.005 * float(expected.abs().max()))
