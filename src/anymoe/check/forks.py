"""Runs jobs in forked processes. A compiler pass can abort, hang, or name its cause on stderr alone."""

import contextlib
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

_MOST_WORKERS = 16  # each may take a GB or more


@dataclass(frozen=True)
class Outcome:
    results: list[Any]  # what the job yielded before it ended
    output: str
    timed_out: bool
    status: int  # the exit code, or minus the signal


@dataclass
class _Child:
    index: int
    pid: int
    deadline: float
    output: IO[bytes]
    results: list[Any]


def run_forked(jobs: Sequence[Callable[[], Iterator[Any]]], timeout: float) -> Iterator[tuple[int, Outcome]]:
    """Yields each job's index and outcome as it ends. A job has `timeout` seconds for each thing that it yields."""
    waiting = list(enumerate(jobs))[::-1]
    running: dict[Connection, _Child] = {}
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    while waiting or running:
        while waiting and len(running) < workers:
            index, job = waiting.pop()
            reader, writer = Pipe(duplex=False)
            output = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed when the child ends)
            if not (pid := os.fork()):
                _work(job, writer, output)
            writer.close()
            running[reader] = _Child(index, pid, time.monotonic() + timeout, output, [])
        ready = wait(list(running), max(0, min(child.deadline for child in running.values()) - time.monotonic()))
        for reader, child in list(running.items()):
            if reader in ready:
                with contextlib.suppress(EOFError):
                    child.results.append(reader.recv())
                    child.deadline = time.monotonic() + timeout
                    continue
            elif time.monotonic() < child.deadline or reader.poll():
                continue
            else:
                os.kill(child.pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
            del running[reader]
            with reader, child.output:
                child.output.seek(0)
                text = child.output.read().decode(errors="replace")
            yield child.index, Outcome(child.results, text, reader not in ready, status)


def _work(job: Callable[[], Iterator[Any]], writer: Connection, output: IO[bytes]) -> None:
    status = 1
    try:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        for result in job():
            writer.send(result)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
