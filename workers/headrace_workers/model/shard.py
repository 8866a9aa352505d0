"""One rank's place in a model that is split across several, and the collectives that join them."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Shard:
    """`Shard()` is the whole model.

    Without a group the collectives do nothing, so a rank's share can be planned or timed alone.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = field(default=None, compare=False)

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
        dist.all_gather_into_tensor(gathered, x.contiguous(), group=self.group)
        return gathered.view(self.size, *x.shape).transpose(0, 1).flatten(1)


WHOLE = Shard()
