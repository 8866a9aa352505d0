import pytest

from headrace_kernels.runtime.compiler import CodeCache, Variant, compile_variant
from headrace_kernels.runtime.errors import KernelError

SMALL = Variant("gather", (("BF16", 0),))


def test_an_empty_report_is_not_written_into_pythons_shared_bytes():
    """CPython has one object for each single byte, so NVRTC must never be given one to fill."""
    assert compile_variant(SMALL, "sm_80").startswith(b"\x7fELF")
    assert [bytes([value])[0] for value in range(256)] == list(range(256))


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
