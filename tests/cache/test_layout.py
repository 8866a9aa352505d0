from hypothesis import given
from hypothesis import strategies as st

from headrace_kernels.attention import paged
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.cache.specs import BLOCK_TOKENS, Paged, Recurrent

specs = st.builds(
    Paged, st.sampled_from([1, 2, 3]), st.sampled_from([32, 64]), st.sampled_from([None, 20])
) | st.builds(Recurrent, st.sampled_from([160, 50_000]))


def test_the_cache_and_the_kernels_agree_on_a_block():
    assert BLOCK_TOKENS == paged.BLOCK_TOKENS


@given(st.lists(specs, min_size=1, max_size=12))
def test_no_two_layers_overlap(layers):
    layout, taken = CacheLayout.of(layers, itemsize=2), []
    for spec, place in zip(layers, layout.places, strict=True):
        if isinstance(spec, Paged):
            size, room = 2 * spec.block_values, layout.slice_bytes
            assert layout.windows[place.table] == spec.window
        else:
            size, room = spec.state_bytes, layout.state_blocks * layout.block_bytes
            assert place.table == len(layout.windows)
        assert place.offset + size <= room
        assert place.plane < layout.planes
        for other, other_size in taken:
            apart = other.offset + other_size <= place.offset or place.offset + size <= other.offset
            assert apart or other[:2] != place[:2]
        taken.append((place, size))


def test_equal_layers_make_one_group_with_nothing_wasted():
    layout = CacheLayout.of([Paged(8, 128)] * 32, itemsize=2)
    assert (layout.tables, layout.block_bytes) == (1, BLOCK_TOKENS * 131_072)


def test_a_hybrids_states_fill_whole_blocks_of_its_attention():
    layout = CacheLayout.of([*[Recurrent(3 << 20)] * 3, Paged(4, 256)] * 16, itemsize=2)
    assert (layout.block_bytes, layout.state_blocks) == (1 << 20, 144)
    assert layout.blocks_to_run(1600, 512) == 244


def test_a_window_bounds_what_a_sequence_holds():
    layout = CacheLayout.of([*[Paged(4, 256, 1024)] * 5, Paged(2, 256)] * 2, itemsize=2)
    assert layout.windows == (*[1024] * 10, None)
    assert layout.blocks_to_run(160_000, 512) == 10 * 97 + 10_000
