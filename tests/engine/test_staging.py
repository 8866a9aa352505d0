import pytest

from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.staging import in_row_order


@pytest.mark.parametrize(
    ("given", "expected", "long_rows"),
    [
        ([(0, 50)], [50], 0),
        ([(9, 10), (0, 9000), (899, 900), (19, 20)], [10, 900, 20, 9000], 0),
        ([(4999, 5000), (7999, 8000)], [5000, 8000], 0),
        ([(0, 70), (9, 10), (19, 20), (4999, 5000), (29, 30)], [5000, 10, 20, 30, 70], 1),
    ],
)
def test_long_contexts_lead_and_spans_follow(given, expected, long_rows):
    plan = [Chunk(None, 0, start, end, True, True, False) for start, end in given]
    ordered, count = in_row_order(plan)
    assert ([chunk.end for chunk in ordered], count) == (expected, long_rows)
