import pytest

from headrace_workers.cache.manager import CacheManager
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.scheduler import Scheduler
from headrace_workers.startup.loading import trial_requests
from tests.cache.audit import LAYOUTS


@pytest.mark.parametrize(
    ("context", "slots", "rows"),
    [(4096, 8, 1024), (1024, 8, 1024), (513, 8, 1024), (200, 8, 1024), (200, 2, 398), (1, 4, 4)],
)
def test_the_trial_is_the_largest_step_that_the_limits_allow(context, slots, rows):
    limits = Limits(context, slots, step_tokens=1024, vocab_size=512)
    scheduler = Scheduler(limits, CacheManager(LAYOUTS["plain"], 256, limits.step_tokens))
    for request in trial_requests(limits, limits.step_tokens):
        assert len(request.prompt) + request.max_tokens <= context
        scheduler.add(request)
    assert sum(chunk.rows for chunk in scheduler.schedule().chunks) == rows
