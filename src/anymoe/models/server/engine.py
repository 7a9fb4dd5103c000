"""Runs a runner on a thread of its own, and brings each answer's tokens to the event loop."""

import asyncio
import queue
import threading
import traceback
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from anymoe.models.generate.job import Answer, Event, Job, Runner, Token

QUEUE = 1024  # answers, with those that run


class Busy(Exception):
    """The queue is full."""


class Stream:
    """One job's tokens, with its end token. It lives on the event loop."""

    def __init__(self, job: Job) -> None:
        self.answer = Answer(job)
        self.items: deque[Token | Exception | None] = deque()  # None ends it, and an error is raised to the reader
        self._filled = asyncio.Event()

    def put(self, item: Token | Exception | None) -> None:
        self.items.append(item)
        self._filled.set()

    def cancel(self) -> None:
        """The reader stops at once, and the runner at its next step."""
        self.answer.cancelled = True
        self._filled.set()

    async def __aiter__(self) -> AsyncIterator[Token]:
        while not self.answer.cancelled:
            if not self.items:
                self._filled.clear()
                await self._filled.wait()
            elif isinstance(item := self.items.popleft(), Token):
                yield item
            elif item is None:
                return
            else:
                raise item


class Engine:
    def __init__(self, runner: Runner, ends: frozenset[int]) -> None:
        self.ends = ends  # the tokens that end an answer
        self.fault: str | None = None  # why the runner has stopped for good
        self._runner = runner
        self._streams: dict[Answer, Stream] = {}
        self._inbox: queue.SimpleQueue[list[Answer] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, args=(loop,), name="anymoe-engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> list[Stream]:
        """Queue all of the jobs, or none. It never waits."""
        if self.fault:
            raise RuntimeError(self.fault)
        if len(self._streams) + len(jobs) > QUEUE:
            raise Busy(f"{len(self._streams)} answers are waiting, and the queue holds {QUEUE}: try again later")
        streams = [Stream(job) for job in jobs]
        self._streams |= {stream.answer: stream for stream in streams}
        self._inbox.put([stream.answer for stream in streams])
        return streams

    def interrupt(self) -> None:
        for stream in self._streams.values():
            stream.put(RuntimeError("the server is shutting down"))

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.cancel()
        self._inbox.put(None)
        if self._thread is not None:
            await asyncio.to_thread(self._thread.join, 10)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        runner = self._runner
        try:
            while True:
                while not (runner.busy and self._inbox.empty()):
                    if (answers := self._inbox.get()) is None:
                        return runner.close()
                    for answer in answers:
                        runner.add(answer)
                if events := runner.step():
                    loop.call_soon_threadsafe(self._deliver, events)
        except Exception as error:  # such as a GPU that has gone, which no one answer is to blame for
            traceback.print_exc()
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._break, f"the engine has stopped, and needs a restart: {error}")

    def _deliver(self, events: list[Event]) -> None:
        for answer, item in events:
            (self._streams[answer] if isinstance(item, Token) else self._streams.pop(answer)).put(item)

    def _break(self, fault: str) -> None:
        self.fault = fault
        self._deliver([(answer, RuntimeError(fault)) for answer in self._streams])
