"""Which lane a worker serves next: weighted fair queueing, counted in tokens. No I/O.

A lane's virtual time is the tokens that this worker has spent on it, over its weight. The lane
with the earliest goes first. Each worker is fair by itself, and so the pool is.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Account:
    """Each field has one thread that writes it."""

    weight: float = 1.0
    offset: float = 0.0  # virtual time from all but `output_tokens`
    drained: bool = False  # the last claim left its lane empty
    output_tokens: int = 0  # counted by the link's sender

    @property
    def virtual_time(self) -> float:
        return self.offset + self.output_tokens / self.weight

    def move_to(self, virtual_time: float) -> None:
        self.offset += virtual_time - self.virtual_time


class Shares:
    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._now = 0.0  # the virtual time of the lane that was served last

    def in_turn(self, lanes: Iterable[str]) -> list[str]:
        return sorted(lanes, key=self.virtual_time)

    def served(self, lane: str, drained: bool) -> None:
        """The lanes that came before it were empty, and they save up no credit meanwhile."""
        self._now = self.virtual_time(lane)
        self._accounts.setdefault(lane, Account()).drained = drained

    def charge(self, lane: str, weight: float, prompt_tokens: float) -> Account:
        """The account to which the job's output is to be added."""
        start = self.virtual_time(lane)
        account = self._accounts.setdefault(lane, Account(drained=True))
        account.weight = weight
        account.move_to(start + prompt_tokens / weight)
        return account

    def settle(self, in_use: Collection[Account | None]) -> None:
        """A lane with nothing waiting and nothing running owes nothing for its past."""
        self._accounts = {
            lane: account
            for lane, account in self._accounts.items()
            if account in in_use or not (account.drained or account.virtual_time <= self._now)
        }

    def virtual_time(self, lane: str) -> float:
        account = self._accounts.get(lane)
        return max(self._now, account.virtual_time) if account else self._now
