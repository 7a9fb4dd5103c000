"""Runs jobs in other processes. An illegal access spoils a process for good, so one whose job failed is replaced."""

import contextlib
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Job = Callable[[], Any]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Failure:
    cause: str


def _serve(connection: Connection, warm_up: Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller hears it too, and ends this process
    with contextlib.suppress(Exception):  # the first job will meet it again
        warm_up()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv()
            try:
                result = job()
            except Exception as error:
                result = Failure(f"{type(error).__name__}: {error}")
            connection.send(result)


class Worker:
    """A process that is started when it is needed."""

    def __init__(self, warm_up: Job) -> None:
        self.warm_up = warm_up
        self.process: BaseProcess | None = None

    def start(self) -> Connection:
        if self.process is None:
            self.connection, theirs = multiprocessing.Pipe()
            with theirs:
                process = multiprocessing.get_context("spawn").Process(
                    target=_serve, args=(theirs, self.warm_up), daemon=True
                )
                process.start()
            self.process = process
        return self.connection

    def stop(self) -> int | None:
        """Returns the exit code."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join(5)  # one that is stuck in the driver may not end
        self.connection.close()
        return process.exitcode

    def receive(self) -> Any:
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            assert self.process is not None
            self.process.join(5)
            return Failure(f"its process died with status {self.stop()}")
        if isinstance(result, Failure):
            self.stop()
        return result


def stop_all(workers: list[Worker]) -> None:
    """Side by side, as a process that holds a GPU takes a while to end."""
    for worker in workers:
        if worker.process:
            worker.process.kill()
    for worker in workers:
        worker.stop()


def run_jobs(
    jobs: Mapping[Key, Job], workers: list[Worker], patience: float, deadline: float = math.inf
) -> Iterator[tuple[Key, Any]]:
    """Yields each result or `Failure` as it comes. The caller may add jobs meanwhile.

    Jobs that have not ended by the deadline, which is on the monotonic clock, yield nothing.
    """
    started = 0
    busy: dict[Worker, tuple[Key, float]] = {}
    try:
        while (started < len(jobs) or busy) and time.monotonic() < deadline:
            idle = [worker for worker in workers if worker not in busy]
            for worker, (key, job) in zip(idle, list(jobs.items())[started:], strict=False):
                started += 1
                connection = worker.start()
                with contextlib.suppress(ConnectionError):  # it has died, which `receive` tells
                    connection.send(job)
                busy[worker] = key, time.monotonic() + patience
            first = min(deadline, *(limit for _, limit in busy.values()))
            ready = wait([worker.connection for worker in busy], max(0, first - time.monotonic()))
            for worker, (key, limit) in list(busy.items()):
                if worker.connection in ready:
                    del busy[worker]
                    yield key, worker.receive()
                elif time.monotonic() >= limit:
                    del busy[worker]
                    worker.stop()
                    yield key, Failure(f"it did not end within {patience:g} s")
    finally:
        stop_all(list(busy))
