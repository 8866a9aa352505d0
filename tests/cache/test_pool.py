from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from headrace_workers.cache.pool import BlockPool


@given(st.lists(st.tuples(st.text("ab", max_size=4), st.booleans()), max_size=40))
def test_the_pool_never_gives_away_a_held_block(actions):
    pool, held, contents = BlockPool(8), [], {}
    for word, releases in actions:
        names = [word[: i + 1] for i in range(len(word))]
        hits = [pool.block_named(name) for name in takewhile(pool.__contains__, names)]
        assert [contents[block] for block in hits] == names[: len(hits)]
        in_use, fresh = {block for blocks in held for block in blocks}, len(names) - len(hits)
        fits = pool.count_unheld(hits) + fresh <= pool.free
        assert fits == (len(in_use | set(hits)) + fresh <= 8)
        if fits:
            pool.hold(hits)
            blocks = hits + pool.allocate(fresh)
            assert not in_use & set(blocks[len(hits) :])
            assert len(set(blocks)) == len(blocks)
            for block, name in list(zip(blocks, names, strict=True))[len(hits) :]:
                pool.name(block, name)
                contents[block] = name
            held.append(blocks)
        if releases and held:
            pool.release(reversed(held.pop(0)))
        assert pool.free == 8 - len({block for blocks in held for block in blocks})


def test_the_bundle_that_was_used_longest_ago_is_evicted_whole():
    forgotten = []
    pool = BlockPool(7, forgotten.append)
    first, second = pool.allocate(3), pool.allocate(3)
    pool.cache_bundle(first, "first")
    pool.cache_bundle(second, "second")
    pool.refresh("first")
    assert not set(pool.allocate(2)) & set(first)
    assert (forgotten, pool.free) == (["second"], 5)
    assert (pool.take_bundle("first"), pool.free) == (first, 2)
