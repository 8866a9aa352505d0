"""A run: the broker and the workers are children, and this process is a gateway with no socket."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path

from headrace.batch.progress import Meter, tally
from headrace.batch.requests import read_requests
from headrace.batch.results import Results
from headrace.devices import divide_devices
from headrace.options import DemandFlags, LogFlags, WorkerFlags, as_environment
from headrace.private_redis import start_redis
from headrace.process import CommandFailed
from headrace.roles import engine_options
from headrace.supervisor import HEADRACE, Child
from headrace_gateway.access import DEFAULT
from headrace_gateway.batching.answering import WINDOW_LINES, answer_lines
from headrace_gateway.batching.lines import Line
from headrace_gateway.settings import GatewaySettings
from headrace_gateway.state import Gateway
from headrace_queue.background import in_background
from headrace_queue.storage.batches import Result

log = logging.getLogger(__name__)

_TICK_S = 0.1
_STOP_S = 1.0  # no child holds anything that is worth a wait


def run_batch(
    model: str,
    input_file: Path,
    output_file: Path,
    media_domains: tuple[str, ...],
    worker: WorkerFlags,
    logs: LogFlags,
) -> None:
    engine_options(worker)
    names = worker.served_model_name or [model]
    requests = asyncio.run(read_requests(input_file, names))
    if output_file.exists() and output_file.samefile(input_file):
        raise CommandFailed(f"{output_file} is the input file too. Give another --output-file.")

    with closing(Results(output_file, requests, _recipe(model, worker))) as results:
        if results.unanswered:
            if results.done:
                log.info("Carrying on, with %s.", tally(results))
            _run(model, names, results, media_domains, worker, logs)
    if results.unanswered:
        log.info("Stopped with %s. The same command carries on.", tally(results))
        raise KeyboardInterrupt
    log.info("%s. The results are in %s.", tally(results), output_file)
    if results.failed:
        log.warning("A failed request's line gives the reason, in response.body.error.")


def _recipe(model: str, flags: WorkerFlags) -> object:
    """What decides the answers. The other flags may change between runs, as after lack of memory.

    It goes into each result's id, so a change here makes older output files foreign.
    """
    return (
        str(Path(model).resolve()) if Path(model).is_dir() else model,
        flags.revision,
        flags.quantize,
        flags.chat_template and str(flags.chat_template.resolve()),
        flags.generation_config,
        flags.override_generation_config,
        flags.default_chat_template_kwargs,
    )


def _run(
    model: str,
    names: Sequence[str],
    results: Results,
    media_domains: tuple[str, ...],
    worker: WorkerFlags,
    logs: LogFlags,
) -> None:
    """Returns when every request is answered, or at a signal."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    # It would advise installing Redis to store files, which this command has no use for.
    logging.getLogger("headrace_gateway.storage").setLevel(logging.ERROR)

    with (
        _private_pool(model, worker, logs) as (url, broker, workers),
        closing(Meter(results, logs.log_json)) as meter,
    ):
        children = [broker, *workers]
        while not (signals or any(child.has_started for child in workers)):
            for child in children:
                if child.failed:
                    raise CommandFailed(child.cause_of_death())
                child.keep_alive()
            time.sleep(_TICK_S)
        if signals:
            return

        async def watch() -> None:
            while results.unanswered and not signals:
                meter.update()
                for child in children:
                    child.keep_alive()
                await asyncio.sleep(_TICK_S)

        window_lines = len(workers) * max(WINDOW_LINES, 2 * (worker.max_sequences or 0))
        settings = GatewaySettings(
            url, models=(names[0],), media_domains=media_domains, max_queued=sys.maxsize
        )
        try:
            asyncio.run(_answer(settings, names, results, window_lines, until=watch))
        except* CommandFailed as failures:
            raise _first_of(failures) from None


@contextmanager
def _private_pool(
    model: str, worker: WorkerFlags, logs: LogFlags
) -> Iterator[tuple[str, Child, list[Child]]]:
    """The queue's URL, its broker, and as many workers as the devices hold."""
    for flag in fields(DemandFlags):  # set for a server, they would have our workers offer more
        os.environ.pop(f"HEADRACE_{flag.name.upper()}", None)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))
        broker, url = start_redis(scratch)
        stack.callback(broker.stop, _STOP_S)
        workers: list[Child] = []
        for flags in divide_devices(model, worker):
            child = Child(
                f"worker on {flags.device}" if flags.device else "worker",
                [*HEADRACE, "worker", "--", model],
                as_environment(logs, flags) | {"HEADRACE_REDIS_URL": url},
                scratch / str(len(workers)),
            )
            workers.append(child)
            stack.callback(child.stop, _STOP_S)
        yield url, broker, workers


async def _answer(
    settings: GatewaySettings,
    names: Sequence[str],
    results: Results,
    window_lines: int,
    until: Callable[[], Awaitable[None]],
) -> None:
    gateway = Gateway(settings)
    models = dict.fromkeys(names, names[0])

    async def unanswered() -> AsyncIterator[tuple[int, Line]]:
        for numbered in enumerate(list(results.unanswered.values())):
            yield numbered

    def record(answered: tuple[int, Result]) -> None:
        results.add(answered[1].line)

    async with (
        gateway.running(),
        in_background(
            answer_lines(gateway, DEFAULT.name, models, unanswered(), record, window_lines)
        ),
    ):
        await until()


def _first_of(error: BaseException) -> BaseException:
    """Each task group that an error passes through wraps it once more."""
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
