"""Followers repeat what rank 0 asks of its runner and of its adapters' slots.

Every rank gets the same logits and so draws the same tokens. A step therefore sends nothing back.
"""

import time
from typing import NoReturn

import torch

from headrace_workers.engine.interface import Adapter, AdapterSlots
from headrace_workers.engine.plan import Masks, Plan, Results, Runner, Step
from headrace_workers.errors import StartupError, describe_failure
from headrace_workers.ranks.channel import Channel
from headrace_workers.ranks.watch import TICK_S


class LeadingRunner:
    """A `Runner`. Each call is sent before it is made, since its collectives need all the ranks."""

    def __init__(self, runner: Runner, channel: Channel) -> None:
        self._runner, self._channel = runner, channel

    def launch(self, plan: Plan) -> Step:
        self._channel.send(plan)
        return _LeadingStep(self._runner.launch(plan), self._channel)

    def dismiss(self) -> None:
        """Makes `follow_steps` return."""
        self._channel.send(None)


class _LeadingStep:
    def __init__(self, step: Step, channel: Channel) -> None:
        self._step, self._channel = step, channel

    def drafts(self) -> dict[int, list[int]]:
        return self._step.drafts()

    def draw(self, masks: Masks) -> None:
        self._channel.send(masks)
        self._step.draw(masks)

    def wait(self) -> Results:
        return self._step.wait()


def follow_steps(runner: Runner, channel: Channel) -> None:
    """Like rank 0, it launches one step before it waits for the last."""
    previous = None
    while plan := channel.receive():
        step = runner.launch(plan)
        step.draw(channel.receive())
        if previous:
            previous.wait()  # which raises any error of the device
        previous = step


def watch_device(device: torch.device) -> NoReturn:
    """Raises a follower's fault even if rank 0, stuck in that step, sends no further plan."""
    stream = torch.cuda.default_stream(device)
    while True:
        stream.query()
        time.sleep(TICK_S)


class LeadingSlots:
    """`AdapterSlots`. An adapter counts as loaded only if every rank has read the same one."""

    def __init__(self, slots: AdapterSlots, channel: Channel) -> None:
        self.count = slots.count
        self._slots, self._channel = slots, channel

    def load(self, slot: int, source: str) -> Adapter:
        self._channel.send((slot, source))
        try:
            adapter = self._slots.load(slot, source)
        finally:
            _, *outcomes = self._channel.gather(None)
        for rank, outcome in enumerate(outcomes, start=1):
            if not isinstance(outcome, Adapter):
                raise StartupError(f"On rank {rank}: {outcome}")
            if outcome.digest != adapter.digest:
                raise StartupError(
                    f"The adapter {source} has other weights on rank {rank} than on rank 0. Put "
                    "the same files on every machine."
                )
        return adapter


def follow_adapters(slots: AdapterSlots, channel: Channel) -> NoReturn:
    while True:
        slot, source = channel.receive()
        outcome: Adapter | str
        try:
            outcome = slots.load(slot, source)
        except Exception as error:  # rank 0 reports it, and the model goes on
            outcome = describe_failure(error)
        channel.gather(outcome)
