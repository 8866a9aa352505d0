"""From a plan to rows: their order, padding for graphs, the shared prefix, and several draws."""

import pickle
import random
from array import array

import pytest
import torch
from msgspec.structs import replace

from headrace_workers.engine.arrangement import Arrangement, StepShape
from headrace_workers.engine.graphs import graph_shapes, padded_shape
from headrace_workers.engine.interface import Limits, Request
from headrace_workers.engine.plan import Chunk
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.staging import Staging
from tests.cache.audit import LAYOUTS
from tests.support.models import GEMMA, HYBRID, MIXTURE, TINY, WINDOWED, generate, run, small_engine


def chunk(start, end, *tables, slot=0, tokens=None):
    tokens = array("i", range(start, end) if tokens is None else tokens)
    return Chunk(slot, start, end, tokens, tuple(array("i", table) for table in tables or [[slot]]))


@pytest.mark.parametrize(
    ("given", "expected", "long_decodes"),
    [
        ([(0, 50)], [50], 0),
        ([(9, 10), (0, 9000), (899, 900), (19, 20)], [10, 900, 20, 9000], 0),
        ([(4999, 5000), (7999, 8000)], [5000, 8000], 0),
        ([(0, 70), (9, 10), (19, 20), (4999, 5000), (29, 30)], [5000, 10, 20, 30, 70], 1),
    ],
)
def test_long_decodes_lead_and_prefills_follow(given, expected, long_decodes):
    step = Arrangement.of([chunk(*pair) for pair in given], LAYOUTS["plain"])
    assert [c.end for c in (*step.decodes, *step.prefills)] == expected
    assert step.long_decodes == long_decodes


def sharing(*shared_blocks):
    """Decodes at position 4000, each of which has that many of the same first blocks."""
    tables = (
        [*range(n), *range(1000 * i + n, 1000 * i + 251)] for i, n in enumerate(shared_blocks, 1)
    )
    return [chunk(4000, 4001, table) for table in tables]


def branching(trunk_blocks, *branches):
    """Decodes that share a trunk, and then in each branch (decodes, blocks) some more."""
    chunks = []
    for number, (count, blocks) in enumerate(branches, 1):
        common = [*range(trunk_blocks), *range(10**5 * number, 10**5 * number + blocks)]
        for _ in range(count):
            own = range(10**6 + 1000 * len(chunks), 10**7)[: 251 - len(common)]
            chunks.append(chunk(4000, 4001, [*common, *own]))
    return chunks


def prefixes_of(step):
    return [(len(prefix.members), prefix.tokens) for prefix in step.prefixes]


@pytest.mark.parametrize(
    ("chunks", "prefixes"),
    [
        (sharing(*[200] * 8), [(8, 3200)]),
        (sharing(*[200] * 4, 190, *[200] * 4), [(9, 3008)]),  # the least, in whole tiles
        (sharing(*[200] * 4, 150, *[200] * 4), [(8, 3200)]),  # which saves more without the ninth
        (sharing(*[200] * 4, 0, *[200] * 4), [(8, 3200)]),
        (sharing(2, 5, *[200] * 12, 9, 20, 21), [(12, 3200)]),  # each parts at its own block
        (sharing(*[200] * 7), []),  # too few rows
        (sharing(*[90] * 8), []),  # too little to save
        ([*sharing(*[200] * 8), chunk(0, 30, [9000, 9001])], [(8, 3200)]),  # a prefill has no say
        ([*sharing(*[200] * 8), chunk(3100, 3101, range(200))], [(9, 3072)]),  # nor past a position
        (branching(0, (5, 240), (4, 240), (3, 200), (1, 0)), [(5, 3840), (4, 3840), (3, 3200)]),
        (branching(8, (5, 200), (4, 200)), [(5, 3328), (4, 3328)]),  # after a short preamble
        (branching(200, (5, 8), (4, 8)), [(9, 3200)]),  # after a long one
    ],
)
def test_the_prefixes_that_are_read_once(chunks, prefixes):
    step = Arrangement.of(chunks, LAYOUTS["plain"])
    assert (prefixes_of(step), step.shape.has_shared_prefix) == (prefixes, bool(prefixes))


def test_a_prefix_s_members_follow_their_rows_when_a_long_one_moves_first():
    chunks = [*sharing(*[240] * 8), chunk(4000, 4001, range(50_000, 50_251))]
    step = Arrangement.of(chunks, LAYOUTS["plain"])
    assert (step.long_decodes, step.decodes[0]) == (1, chunks[-1])
    assert [list(prefix.members) for prefix in step.prefixes] == [list(range(1, 9))]


def test_windows_and_states_have_no_say_in_the_shared_prefix():
    chunks = [
        replace(c, tables=(array("i", [i] * 251), *c.tables, array("i", [i, i])))
        for i, c in enumerate(sharing(*[200] * 8))
    ]
    assert prefixes_of(Arrangement.of(chunks, LAYOUTS["hybrid with a window"])) == [(8, 3200)]
    assert prefixes_of(Arrangement.of(chunks, LAYOUTS["window"])) == []


@pytest.mark.parametrize("most", [512, 1024])
@pytest.mark.parametrize(
    ("slots", "tokens"), [(256, 8192), (64, 2048), (5, 20), (300, 100), (1, 1)]
)
def test_every_small_step_has_a_graph_that_holds_it(slots, tokens, most):
    captured = graph_shapes(Limits(4096, slots, tokens, 512, graph_rows=most))
    shapes = [StepShape(n, n, False, n >= 8 and n % 2) for n in range(1, min(slots, tokens) + 1)]
    shapes += [StepShape(n, min(n - 2, slots - 1), True) for n in range(2, min(tokens, most) + 1)]
    for shape in shapes:
        padded = padded_shape(shape, captured)
        assert shape.rows <= padded.rows <= max(32, 2 * shape.rows)
        assert shape.max_decodes <= padded.max_decodes
        assert (padded.has_prefill, padded.has_shared_prefix) == (
            shape.has_prefill,
            shape.has_shared_prefix,
        )
    assert padded_shape(StepShape(most + 1, 0, True), captured) is None


def test_padding_rows_belong_to_no_sequence():
    layout, shape = LAYOUTS["hybrid"], StepShape(80, 8, True)
    limits, cpu = Limits(128, 8, 128, 512), torch.device("cpu")
    buffer, sampler = Staging(limits, layout, 128, cpu), Sampler(limits, cpu)
    tokens, (paged, states) = buffer.view(shape).tokens, buffer.view(shape).batches
    buffer.fill(Arrangement.of([chunk(0, 80, range(5), [5, 6])], layout), shape, sampler)
    chunks = [chunk(3, 73, range(5), [5, 6]), chunk(17, 18, [7, 8], [9, 10], slot=3, tokens=[])]
    buffer.fill(Arrangement.of(chunks, layout), shape, sampler)

    assert tokens.tolist() == [512 + 3, *range(3, 73), *[0] * 9]
    assert paged.positions.tolist() == [17, *range(3, 73), *[-1] * 9]
    assert paged.tiles[:7].tolist() == [1, 64, 0, 65, 6, 0, 0]
    for batch, blocks in ((paged, [[7, 8], [0, 1]]), (states, [[9, 10], [5, 6]])):
        found = [(rows, start, table[:2].tolist()) for rows, start, table in batch.sequences()]
        assert found == [(slice(0, 1), 17, blocks[0]), (slice(1, 71), 3, blocks[1])]


class EagerGraphs:
    """Runs each padded shape afresh, where a GPU would replay it."""

    def __init__(self):
        self.captured, self.replayed = {}, set()

    def capture(self, shape, forward):
        forward(shape)
        self.captured[shape] = forward

    def replay(self, shape):
        self.replayed.add(shape)
        return self.captured[shape](shape)


@pytest.mark.parametrize("folder", [TINY, WINDOWED, HYBRID], ids=lambda path: path.name)
def test_padded_steps_give_the_same_tokens(folder):
    prompts = [list(range(10 * n, 17 * n + 1)) for n in range(1, 6)]
    expected = generate(small_engine(folder, step_tokens=50), prompts, 10)
    engine, graphs = small_engine(folder, step_tokens=50), EagerGraphs()
    engine._runner._graphs = graphs
    for shape in graph_shapes(engine.limits):
        engine._runner.capture(shape)
    assert generate(engine, prompts, 10) == expected
    assert {StepShape(8, 8, False), StepShape(64, 8, True)} <= graphs.replayed


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_mixture_replays_larger_steps_than_a_dense_model(device, monkeypatch):
    dtype, tolerance = ("float32", 1e-3) if device == "cpu" else ("float16", 0.1)
    options = {"device": device, "dtype": dtype, "step_tokens": 2048, "cache_tokens": 4096}
    engine, replayed = small_engine(MIXTURE, **options), []
    runner = engine._runner
    if device == "cpu":
        runner._graphs = EagerGraphs()
        for shape in graph_shapes(engine.limits):
            runner.capture(shape)
    replay = runner._graphs.replay
    monkeypatch.setattr(runner._graphs, "replay", lambda s: replayed.append(s.rows) or replay(s))

    def best(length, salt):
        prompt = random.Random(length).choices(range(500), k=length)
        [[output]] = run(engine, Request("a", prompt, 1, logprobs=5, cache_salt=salt))
        return [value for _, value in output.logprobs[0].top]

    lengths = 513, 700, 1024, 1025
    found = [best(length, b"padded") for length in lengths]
    assert replayed == [640, 768, 1024]
    runner._graphs = None
    assert found == [pytest.approx(best(length, b"eager"), abs=tolerance) for length in lengths]
    for other in (small_engine(TINY, step_tokens=2048), small_engine(MIXTURE, step_tokens=512)):
        assert other.limits.graph_rows == 512


def test_a_plan_is_plain_data_that_never_changes(monkeypatch):
    engine, plans = small_engine(HYBRID), []
    launch = engine._runner.launch

    def recording(plan):
        plans.append((plan, pickle.dumps(plan)))
        return launch(plan)

    monkeypatch.setattr(engine._runner, "launch", recording)
    run(engine, *(Request(name, list(range(40)), 20, logprobs=1) for name in "ab"))
    assert any(plan.copies for plan, _ in plans)
    for plan, pickled in plans:
        assert pickle.loads(pickled) == plan
        assert b"Sequence" not in pickled


@pytest.mark.parametrize("folder", [TINY, HYBRID, GEMMA], ids=lambda path: path.name)
def test_an_fp8_cache_takes_half_the_room_and_changes_little(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"device": device, "dtype": "float16", "step_tokens": 20, "speculate": True}
    engines = [small_engine(folder, fp8_cache=in_fp8, **options) for in_fp8 in (False, True)]
    request = Request("one", list(range(40, 100)), 4, logprobs=0, score_prompt=True)
    exact, rounded = (
        torch.tensor([entry.chosen for entry in run(engine, request)[0][0].prompt_logprobs])
        for engine in engines
    )
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.05
    whole, half = (engine._runner._layout.slice_bytes for engine in engines)
    assert whole == 2 * half
