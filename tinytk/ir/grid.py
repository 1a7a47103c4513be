"""How many blocks a launch has, which may depend on the numbers that it passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tinygrad import UOp

from .host import evaluated


@dataclass(frozen=True)
class Grid:
    """The kernel deals its jobs out to `blocks` blocks. Given `jobs`, the host leaves out those that would get none."""

    blocks: int = 1
    jobs: UOp | None = None  # an expression of the launch's numbers
    most_jobs: int = 0
    stores_outside_jobs: bool = True
    cluster: int = 1  # where this is more, each of `blocks` is a cluster of so many

    def launched(self, numbers: Mapping[int, int]) -> int:
        """`numbers` has each value by its slot. A launch of no blocks would do nothing."""
        if self.jobs is None:
            return self.blocks * self.cluster
        if (jobs := evaluated(self.jobs, numbers)) > self.most_jobs:
            raise ValueError(f"this call has {jobs} jobs, and its kernel takes at most {self.most_jobs}")
        return max(min(jobs, self.blocks), int(self.stores_outside_jobs)) * self.cluster
