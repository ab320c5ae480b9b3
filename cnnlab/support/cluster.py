"""The processes that train one model together. MPI starts them and calls each one a rank.

Every rank runs the same program. Each method that talks must be called by all of them in the same
order, or they wait for each other for ever.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np

from cnnlab.support import machine
from cnnlab.support.errors import Error, InputError, RunError
from cnnlab.support.log import warn

T = TypeVar("T")

SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""Where Open MPI, the MPICH family and srun say how many copies they started."""

HEAD_START_SECONDS = 3
_ALONE = "To train separate copies instead, set CNNLAB_MPI=0."
_working_alone = ContextVar("working alone", default=False)


class Cluster:
    """A cluster of one, which is what an ordinary run has."""

    rank = 0
    size = 1

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` things. They differ by at most 1, and rank 0's is largest."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.size), -(-count * (rank + 1) // self.size))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def add_up(self, array: np.ndarray) -> None:
        """Replaces each rank's array by the sum of them all."""

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """For work in which the ranks do not talk. One rank's Error is raised on them all."""
        yield


class MpiCluster(Cluster):
    def __init__(self, mpi: Any) -> None:
        from mpi4py.util import pkl5  # which, unlike the plain communicator, can send over 2 GiB

        self._mpi = mpi
        self._world = pkl5.Intracomm(mpi.COMM_WORLD)
        self.rank = self._world.rank
        self.size = self._world.size
        self.out_of_step = False  # this rank failed alone, and the others still wait for it

    def gather(self, value: T) -> list[T]:
        return self._mpi.COMM_WORLD.allgather(value)

    def broadcast(self, value: T) -> T:
        return self._world.bcast(value)

    def add_up(self, array: np.ndarray) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, array, self._mpi.SUM)

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            kind = InputError if isinstance(error, InputError) else RunError
            self._raise_first(kind(f"rank {self.rank}: {error}" if self.rank else str(error)))
        self._raise_first(None)

    def _raise_first(self, own: Error | None) -> None:
        error = next(filter(None, self.gather(own)), None)
        if error:
            error.together = True
            raise error

    def require_in_step(self) -> None:
        if self.out_of_step:
            warn(f"error: rank {self.rank} failed alone, so the job must end.")
            self._world.Abort(1)


@contextmanager
def joined() -> Iterator[Cluster]:
    """This process's cluster. If it alone fails inside the block, its exit ends the whole job."""
    cluster = _connect(launched())
    if not isinstance(cluster, MpiCluster):
        yield cluster
        return
    cluster.require_in_step()
    try:
        yield cluster
    except BaseException as error:
        if not getattr(error, "together", False):
            from mpi4py.run import set_abort_status

            cluster.out_of_step = True
            set_abort_status(getattr(error, "exit_status", error))
            if cluster.rank:  # most errors strike every rank, and rank 0's message is enough
                time.sleep(HEAD_START_SECONDS)
        raise


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block this rank trains by itself, on its own share of the cores or its own GPU."""
    before = _working_alone.set(True)
    try:
        yield
    finally:
        _working_alone.reset(before)


def launched() -> int:
    """How many processes were started to train together."""
    if _working_alone.get() or os.environ.get("CNNLAB_MPI") == "0":
        return 1
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if os.environ.get(name)), 1)


@cache
def _connect(started: int) -> Cluster:
    if started == 1:
        return Cluster()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise InputError(
            f"this is one of {started} processes, and they need mpi4py to train together: {error}"
            f"\n{_advice(error)}\n{_ALONE}"
        ) from error
    cluster = MpiCluster(MPI)
    if cluster.size != started:
        raise InputError(
            f"{started} processes were started, but mpi4py sees {cluster.size}. Use the mpiexec "
            f"of the MPI library that it loads, or srun with a fitting --mpi option. {_ALONE}"
        )
    host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    cores = machine.own_cores()
    rivals = sum(bool(cores & theirs) for theirs in host.allgather(cores))
    machine.place = machine.Place(cluster.rank, host.rank, host.size, rivals)
    return cluster


def _advice(error: Exception) -> str:
    if isinstance(error, ImportError):
        return 'In a clone of cnnlab, run pip install ".[mpi]"'
    return "Load your cluster's MPI. Or, for one that comes with its mpiexec, run pip install mpich"
