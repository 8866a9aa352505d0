import pytest

from headrace_kernels.attention import hopper_constants
from headrace_kernels.compiler import SOURCES, CodeCache, Variant, compile_variant
from headrace_kernels.errors import KernelError
from headrace_kernels.paged import Heads
from headrace_kernels.product_hopper import constants_of, divide
from headrace_kernels.weights import Kind

HEADS = {"HEADS": 32, "KV_HEADS": 8, "HEAD_DIM": 128}
PACKED = [
    {"KIND": kind.name, "INPUTS": 4096, "GROUP": 128, "TABLE": ",".join(map(str, range(16)))}
    for kind in Kind
]
CONSTANTS = {
    "activate": [{"FUNCTION": "SILU", "GATED": 1, "LANE": 8}],
    "add_norm": [{"WIDTH": 4096, "THREADS": 512, "LANE": 4, "CENTRED": 1}],
    "attend_decode": [HEADS | {"CAPPED": 0, "WARPS": 4, "MOST_SPLITS": 32}],
    "attend_prefill": [HEADS | {"CAPPED": 0}],
    "attend_common": [HEADS | {"CAPPED": 0}],
    "attend_prefill_hopper": [HEADS | {"CAPPED": 0} | hopper_constants(Heads(32, 8, 128))],
    "product_hopper": [
        PACKED[0] | {"HALF_SCALES": 1} | constants_of(divide(rows, 256, 64, 132), 128)
        for rows in (16, 32, 64, 512)
    ],
    "expand": PACKED,
    "gather": [{}],
    "product": [
        layout | {"OCTAVES": 1, "BANDS": 1, "WARPS": 8, "DEPTH": 2}
        for layout in (*PACKED, {"DENSE": 1, "INPUTS": 4096})
    ],
    "rotate_and_store": [HEADS],
    "sample": [{"VOCAB": 128256}],
}
SMALL = Variant("gather", (("BF16", 0),))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (path.stem, target)
        for path in sorted(SOURCES.glob("*.cu"))
        for target in ("sm_75", "sm_80", "sm_89", "sm_90a", "sm_120")
        if target == "sm_90a" or not path.stem.endswith("_hopper")
    ],
)
def test_every_kernel_compiles(name, target):
    for constants in CONSTANTS[name]:
        for bf16 in range(1 if target == "sm_75" else 2):
            variant = Variant(name, (("BF16", bf16), *constants.items()))
            assert compile_variant(variant, target).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", CONSTANTS)
def test_no_array_falls_into_local_memory(name):
    """That costs several times the speed, and no test of the numbers would notice."""
    for constants in CONSTANTS[name]:
        assert b".local" not in compile_variant(
            Variant(name, (("BF16", 0), *constants.items())), "compute_90a"
        )


def test_a_failure_quotes_the_compiler():
    with pytest.raises(KernelError, match='identifier "VOCAB" is undefined'):
        compile_variant(Variant("sample", (("BF16", 0),)), "sm_80")


def test_a_sound_entry_is_not_written_again(tmp_path):
    code = CodeCache(tmp_path).get(SMALL, "sm_80")
    (entry,) = tmp_path.iterdir()
    inode = entry.stat().st_ino
    assert CodeCache(tmp_path).get(SMALL, "sm_80") == code
    assert entry.stat().st_ino == inode


@pytest.mark.parametrize("harm", ["emptied", "truncated", "foreign"])
def test_a_harmed_entry_is_rebuilt(harm, tmp_path, caplog):
    cache = CodeCache(tmp_path)
    code = cache.get(SMALL, "sm_80")
    cache.get(SMALL, "sm_89")
    entry, other = sorted(tmp_path.iterdir())
    sound = entry.read_bytes()
    entry.write_bytes({"emptied": b"", "truncated": sound[:-9]}.get(harm, other.read_bytes()))

    assert cache.get(SMALL, "sm_80") == code
    assert entry.read_bytes() == sound
    assert "rebuilding" in caplog.text


def test_a_cache_that_cannot_be_written_is_reported_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = CodeCache(tmp_path / "file" / "kernels")
    assert cache.get(SMALL, "sm_80") != cache.get(SMALL, "sm_89")
    assert caplog.text.count("HEADRACE_CACHE_DIR") == 1
