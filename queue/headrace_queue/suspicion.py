"""Whether a job is what kills its workers. No I/O.

A job that kills workers does so at the same point in its work each time. A kill from outside
falls anywhere, and a worker that was only frozen or cut off speaks again.
"""

from dataclasses import dataclass, field

_DEATHS_TO_RUN_ALONE = 2
_DEATHS_AT_ONE_POINT = 3
_MOST_DEATHS = 8  # at any points
_SAME_POINT_STEPS = 2  # a dying worker's last report may never leave it


@dataclass(slots=True)
class Suspicion:
    # The workers that have died since the job's last token, and the step at which each did.
    deaths: dict[str, int] = field(default_factory=dict)

    @property
    def must_run_alone(self) -> bool:
        return len(self.deaths) >= _DEATHS_TO_RUN_ALONE

    @property
    def is_guilty(self) -> bool:
        last = list(self.deaths.values())[-_DEATHS_AT_ONE_POINT:]
        if len(last) < _DEATHS_AT_ONE_POINT:
            return False
        return max(last) - min(last) <= _SAME_POINT_STEPS or len(self.deaths) >= _MOST_DEATHS

    def worker_died(self, worker: str, step: int) -> None:
        self.deaths[worker] = step

    def worker_lives(self, worker: str) -> None:
        self.deaths.pop(worker, None)

    def job_progressed(self) -> None:
        self.deaths.clear()
