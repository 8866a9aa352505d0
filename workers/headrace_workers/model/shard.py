"""One rank's place in a model that is split across several, and the collectives that join them."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from headrace_kernels.runtime import ceil_div
from headrace_workers.errors import StartupError

# Newer releases of torch rename it, and warn of the old name.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class CannotSplit(StartupError):
    """So many ranks cannot share the model's heads. The message lists the sizes that can."""


def divides_heads(size: int, heads: int, shared_heads: int) -> bool:
    """Whether each rank can have as many heads, with whole shared heads or a copy of one."""
    return heads % size == 0 and (shared_heads % size == 0 or size % shared_heads == 0)


@dataclass(frozen=True)
class Shard:
    """`Shard()` is the whole model.

    Without a group the collectives do nothing, so a rank's share can be planned or timed alone.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = field(default=None, compare=False)

    @property
    def is_alone(self) -> bool:
        """Whether there is nothing to join, and no collective to call."""
        return self.size == 1 and self.group is None

    def heads(self, count: int) -> int:
        """How many this rank has. Where there are fewer than ranks, it has a copy of one."""
        return max(count // self.size, 1)

    def channels(self, *runs: tuple[int, int]) -> torch.Tensor | None:
        """Those of this rank's heads, in a row that is runs of (heads, channels in a head).

        None stands for all of them.
        """
        if self.size == 1:
            return None
        own, start = [], 0
        for count, dim in runs:
            first = start + self.rank * count // self.size * dim
            own.append(torch.arange(first, first + self.heads(count) * dim))
            start += count * dim
        return torch.cat(own)

    def span(self, width: int, unit: int) -> slice:
        """This rank's share of a width, in whole units. Earlier ranks take any that are left over.

        The unit is halved until there is one for every rank.
        """
        while ceil_div(width, unit) < self.size and unit > 1:
            unit //= 2
        each, spare = divmod(ceil_div(width, unit), self.size)
        start, stop = (
            unit * (rank * each + min(rank, spare)) for rank in (self.rank, self.rank + 1)
        )
        return slice(start, min(stop, width))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sums over the ranks, in place. Every rank gets the same bits."""
        if self.group is not None:
            dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """[rows, columns] from each rank, side by side in the order of the ranks."""
        if self.group is None:
            return x if self.size == 1 else x.repeat(1, self.size)
        gathered = x.new_empty(self.size * len(x), x.shape[1])
        _gather_into(gathered, x.contiguous(), group=self.group)
        return gathered.view(self.size, *x.shape).transpose(0, 1).flatten(1)


WHOLE = Shard()
