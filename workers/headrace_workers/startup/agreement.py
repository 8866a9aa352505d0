"""One plan for all of a worker's ranks, though each has its own share of the weights."""

from dataclasses import asdict, replace

from headrace_workers.errors import StartupError
from headrace_workers.ranks.channel import Channel
from headrace_workers.startup.planning import StartupPlan


def agree_on_plan(plan: StartupPlan, channel: Channel) -> StartupPlan:
    """Rank 0's scheduler names blocks for all, so each rank has as many as the tightest can."""
    plan = replace(plan, memory=plan.memory.within(channel.gather(plan.memory)))
    first, *others = channel.gather(_essentials(plan))
    for rank, other in enumerate(others, start=1):
        for name in first:
            if other[name] != first[name]:
                raise StartupError(
                    f"Ranks 0 and {rank} differ in their {name}: {first[name]} and {other[name]}. "
                    "Give every rank the same checkpoint, flags and kind of device."
                )
    return plan


def _essentials(plan: StartupPlan) -> dict[str, object]:
    """All that decides a step's collectives, or what a plan's numbers mean."""
    layout = plan.memory.layout
    return {
        "kind of device": plan.hardware.device.type,
        "fingerprint": plan.fingerprint,
        "dtype": plan.dtype,
        **asdict(plan.memory.limits),
        "cache windows": layout.windows,
        "blocks for a state": layout.state_blocks,
        "images": str(plan.vision),
    }
