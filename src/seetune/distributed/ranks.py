"""The processes of a run. Alone, a rank needs no process group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from seetune.core.errors import ConfigError, RankError, SeetuneError
from seetune.core.events import Reporter, Working

T = TypeVar("T")


class Ranks:
    """The processes of a run, seen from one of them. All ranks call the same methods in the same order."""

    def __init__(self, device: torch.device, rank: int = 0, count: int = 1, host_group: Any = None) -> None:
        """`host_group` runs on gloo, so that agreeing on a few numbers never waits for a GPU."""
        self.device, self.rank, self.count = device, rank, count
        self._host_group = host_group

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Returns the source rank's tensor on this rank's device. The others pass one of the same shape and type."""
        tensor = tensor.to(self.device).contiguous()
        if self.count > 1:
            dist.broadcast(tensor, source)
        return tensor

    def test_collectives(self, report: Reporter) -> None:
        """Checks a broadcast and a sum. The tensors are large, since small ones can take another route."""
        report(Working("testing the communication"))
        own = torch.full((2**22,), self.rank + 1.0, device=self.device)
        last = self.broadcast(own.clone(), self.count - 1)
        dist.all_reduce(own)
        correct = (own == sum(range(self.count + 1))).all() and (last == self.count).all()
        if not all(self.gather(bool(correct))):
            raise RankError("Tensors arrive with other values than were sent. Check the GPUs' links and drivers.")

    def together(self, work: Callable[[], T]) -> list[T]:
        """Runs the work on every rank and returns all results. A `SeetuneError` on one rank is raised on all."""
        outcome: T | SeetuneError
        try:
            outcome = work()
        except SeetuneError as error:
            outcome = error
        results = []
        for rank, result in enumerate(self.gather(outcome)):
            if isinstance(result, SeetuneError):
                shared = result if rank == 0 else type(result)(f"On rank {rank}: {result}")
                if rank != 0 and isinstance(result, ConfigError):  # its key stays, for `model_named_by`
                    shared = ConfigError(f"On rank {rank}: {result.reason}", result.key)
                shared.on_all_ranks = True
                raise shared
            results.append(result)
        return results

    def leader_only(self, work: Callable[[], T]) -> T:
        """Runs the work on rank 0. All ranks get its result, or its `SeetuneError`."""
        nothing: Any = None
        return self.together(work if self.rank == 0 else lambda: nothing)[0]
