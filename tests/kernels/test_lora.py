import random

import pytest
import torch

from headrace_kernels.lora.lora import LoraStack
from headrace_kernels.lora.tiles import AdapterTiles, tile_word_count, tile_words
from tests.kernels.support import assert_close, needs_gpu


def random_pair(rank, inputs, outputs, dtype):
    if not rank:
        return None
    a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    return a.to(dtype), b.to(dtype)


def check(dtype, inputs, widths, ranks_by_slot, runs, padding=0, max_rank=48):
    """The kernels and their references, against each row's own dense product."""
    slots, rows = len(ranks_by_slot), sum(count for _, count in runs) + padding
    x, base = torch.randn(rows, inputs, dtype=dtype), torch.randn(rows, sum(widths), dtype=dtype)
    stack, adapters = LoraStack(slots, max_rank, inputs, widths, x), []
    for slot, ranks in enumerate(ranks_by_slot):
        # Nothing of a slot's earlier adapter may be left.
        stack.write(slot, [random_pair(max_rank, inputs, width, dtype) for width in widths])
        sizes = zip(ranks, widths, strict=True)
        adapters.append([random_pair(rank, inputs, width, dtype) for rank, width in sizes])
        stack.write(slot, adapters[slot])

    row_slots = [slot for slot, count in runs for _ in range(count)] + [None] * padding
    plain = [row for row, slot in enumerate(row_slots) if slot is None]
    x[plain] = torch.nan
    expected = base.to(torch.float32, copy=True)
    for slot, pairs in enumerate(adapters):
        own = [row for row, found in enumerate(row_slots) if found == slot]
        for pair, columns in zip(pairs, expected.split(widths, dim=1), strict=True):
            if pair:
                columns[own] += x[own].float() @ pair[0].float().T @ pair[1].float().T

    tiles = AdapterTiles(torch.tensor(tile_words(runs, rows, slots), dtype=torch.int32), rows)
    kernels = stack.shrink, stack.expand
    for shrink, expand in (kernels, (stack.shrink_reference, stack.expand_reference)):
        out = base.clone()
        expand(shrink(x, tiles), tiles, out)
        assert_close(out, expected, roundings=3)
        assert torch.equal(out[plain], base[plain])


RANKS = [(16, 4, 16), (8, 0, 40), (0, 0, 0), (48, 17, 1)]
DECODES = [(0, 1), (None, 1), (3, 2), (1, 1), (0, 9), (2, 1), (3, 1)]
MIXED = [*DECODES, (1, 70), (None, 150), (3, 33)]


@pytest.mark.parametrize("runs", [[(3, 1)], DECODES, MIXED], ids=["one", "decodes", "mixed"])
def test_each_row_gets_its_own_adapter(dtype, runs):
    check(dtype, 1096, [328, 64, 8], RANKS, runs, padding=3)


@pytest.mark.parametrize("runs", [DECODES, MIXED], ids=["decodes", "mixed"])
def test_widths_need_not_be_whole_vectors(device, runs):
    check(torch.float16, 77, [67, 4, 9], RANKS, runs)


def test_a_block_takes_several_turns_over_many_inputs(device):
    check(torch.float16, 17_416, [16], [(5,)], [(0, 2)])


@needs_gpu
@pytest.mark.parametrize(("sequences", "rows"), [(32, 1), (64, 4), (16, 512)])
@pytest.mark.parametrize(
    ("inputs", "widths"), [(4096, [4096, 1024, 1024]), (4096, [14336] * 2), (14336, [4096])]
)
@pytest.mark.parametrize("rank", [16, 512])
def test_real_shapes(dtype, rank, inputs, widths, sequences, rows):
    runs = [(number % 8, rows) for number in range(sequences)]
    check(dtype, inputs, widths, [[rank] * len(widths)] * 8, runs, max_rank=rank)


def test_tiles_always_fit_the_size_that_a_graph_was_captured_with():
    choose = random.Random(0)
    for _ in range(300):
        slots, longest = choose.randint(1, 12), choose.choice([1, 2, 9, 40])
        sequences = range(choose.randint(1, 40))
        runs = [(choose.randrange(slots), choose.randint(1, longest)) for _ in sequences]
        rows = sum(count for _, count in runs)
        words = tile_words(runs, rows, slots)
        assert len(words) == tile_word_count(rows, slots)
        by_slot = AdapterTiles(torch.tensor(words), rows).rows_by_slot()
        found = sorted((row, slot) for slot, own in by_slot.items() for row in own)
        assert found == list(enumerate(slot for slot, count in runs for _ in range(count)))
