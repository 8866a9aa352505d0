"""Random arrivals and cancels, to drive an engine with."""

from collections import defaultdict
from typing import NamedTuple

from hypothesis import strategies as st

from headrace_workers.engine.interface import Request, Sampling

LONGEST = 170  # prompt and answer


class Arrival(NamedTuple):
    pieces: list  # runs of a few values, so that prompts often share prefixes
    follows: int | None  # it continues that earlier request's prompt and answer
    count: int
    start: int
    lifetime: int | None
    header_tokens: int
    tenant: int


def traffic(most):
    piece = st.sampled_from([[1] * 16, [2] * 16, [1], [2] * 5, [3] * 23])
    arrival = st.builds(
        Arrival,
        st.lists(piece, min_size=1, max_size=4),
        st.none() | st.integers(0, 20),
        st.integers(0, 30),
        st.integers(0, 60),
        st.none() | st.integers(0, 30),
        st.integers(0, 6),
        st.sampled_from([0, 0, 0, 1]),
    )
    return st.lists(arrival, min_size=2, max_size=most)


def assert_serves(engine, arrivals, answer):
    """Every request gets `answer(prompt, count)`, or its start if cancelled, and nothing leaks."""
    actions, expected, texts = defaultdict(list), {}, []
    for number, arrival in enumerate(arrivals):
        name, prompt = str(number), [token for piece in arrival.pieces for token in piece]
        if arrival.follows is not None and texts:
            prompt = (texts[arrival.follows % len(texts)] + prompt)[: LONGEST - arrival.count]
        tokens, resumed = answer(prompt, arrival.count), arrival.count // 2 * (number % 4 == 3)
        expected[name] = tokens[resumed:]
        texts.append(prompt + tokens)
        request = Request(
            name,
            prompt,
            arrival.count,
            Sampling(seed=arrival.tenant),
            generated=tokens[:resumed],
            idle=arrival.start % 5 == 4,
            cache_salt=bytes(arrival.tenant),
            header_tokens=arrival.header_tokens,
        )
        actions[arrival.start].append(request)
        if arrival.lifetime is not None:
            actions[arrival.start + arrival.lifetime].append(name)

    found, finished, cancelled = defaultdict(list), set(), set()
    for step in range(5000):
        for action in actions.pop(step, ()):
            if isinstance(action, Request):
                engine.add(action)
            else:
                engine.cancel(action)
                cancelled.add(action)
        for output in engine.step():
            assert output.id not in finished | cancelled
            found[output.id] += output.tokens
            finished |= {output.id} if output.finish else set()
        if not actions and not engine.busy:
            break

    assert finished | cancelled == set(expected)
    for name, tokens in expected.items():
        assert found[name] == (tokens if name in finished else tokens[: len(found[name])])
    assert engine.load.free_blocks == engine.load.total_blocks
