import operator
import os
import signal
import time

import pytest

from headrace_queue.sandbox import Budget, Overrun, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(operator.call, ValueError, Budget(cpu_s=0.5, memory_bytes=256 << 20), children=2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ((int, "x"), ValueError, "invalid literal"),
        ((operator.truediv, 1, 0), RuntimeError, "ZeroDivisionError"),
        ((sum, range(10**12)), Overrun, "took over 0.5 s of CPU time"),
        ((bytearray, 1 << 30), Overrun, "took over 256 MiB of memory"),
        ((signal.raise_signal, signal.SIGSEGV), Overrun, "with SIGSEGV"),
        ((signal.raise_signal, signal.SIGKILL), Overrun, "with SIGKILL"),
    ],
)
def test_a_failure_is_named_and_costs_only_its_call(sandbox, call, error, words):
    with pytest.raises(error, match=words):
        sandbox.submit("a", *call).result()
    assert sandbox.submit("a", print, "not a reply").result() is None


def test_waiting_is_not_counted_as_cpu_time(sandbox):
    assert sandbox.submit("a", time.sleep, 0.8).result() is None


def test_a_call_that_hangs_is_ended():
    sandbox = Sandbox(operator.call, ValueError, Budget(5, 256 << 20, wall_s=1), children=2)
    with pytest.raises(Overrun, match=r"took over 1 s$"):
        sandbox.submit("a", signal.raise_signal, signal.SIGSTOP).result(30)


def test_one_tenant_never_has_every_child(sandbox, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    blocked, behind = sandbox.submit("a", pipe.read_text), sandbox.submit("a", abs, -1)
    assert sandbox.submit("b", abs, -2).result(30) == 2
    assert not behind.done()
    pipe.write_text("over")
    assert (blocked.result(), behind.result()) == ("over", 1)
