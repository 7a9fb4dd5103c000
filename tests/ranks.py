"""Runs a function on several real processes, joined in a process group on loopback.

    def add(device):  # at the top level of a file
        total = torch.ones(1, device=device)
        torch.distributed.all_reduce(total)
        return total.item()

    def test_add(device):
        assert ranks.run(3, add, device) == [3, 3, 3]

Importing PyTorch takes seconds, so ranks are forked from a server that has done it once, and are kept between tests.
A function must therefore undo what it patches, or be run with `fresh=True`. With a GPU, all ranks share it.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_GPU = torch.cuda.device_count() > 0 and not _INTERPRETED
_context = multiprocessing.get_context("forkserver")
_preloaded = ["torch", "pytest"]
_pools = {}


def preload(*modules):
    """Has the server import these, once for all ranks. Call it at the top of a test file."""
    if not _GPU:  # a module that asks about CUDA as it is imported would leave the forks unable to use it
        _preloaded.extend(modules)


preload("torch._dynamo", "torch.distributed.tensor", "anymoe.parallel", *["anymoe.kernels"] * _INTERPRETED)


def run(world, function, *arguments, timeout=120, fresh=False, dies=(), backend="gloo", **keywords):
    """What `function(*arguments, **keywords)` returns on each of `world` ranks. Every rank starts from seed 0.

    Fails with each rank's traceback if one raises or is not done in `timeout` seconds. `fresh` takes new processes and
    ends them afterwards. `dies` lists the ranks that must end without an answer; their result is None.
    """
    fresh = fresh or bool(dies)
    pool = (None if fresh else _pools.pop((world, backend), None)) or _Pool(world, backend)
    try:
        results = pool.call(function, arguments, keywords, timeout, dies)
    except BaseException:
        pool.close()
        raise
    if fresh:
        pool.close()
    else:
        _pools[world, backend] = pool
    return results


class _Pool:
    def __init__(self, world, backend):
        _context.set_forkserver_preload(_preloaded)
        self.folder = tempfile.TemporaryDirectory(prefix="ranks")
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_serve, args=(theirs, rank, world, backend, self.folder.name), daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, function, arguments, keywords, timeout, dies):
        for pipe in self.pipes:
            pipe.send(
                (inspect.getfile(inspect.unwrap(function)), function.__name__, pickle.dumps((arguments, keywords)))
            )
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results, failures, deadline = [None] * len(waiting), {}, time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                    failure = failure or ("answered, but was to die" if rank in dies else None)
                except (EOFError, ConnectionError):
                    failure = None if rank in dies else f"died\n{self.stack(rank)}"
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + 3)  # the others may be waiting for this one
        for rank in waiting.values():
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.3)
            failures[rank] = f"was still running\n{self.stack(rank)}"
        if failures:
            raise AssertionError("\n".join(f"--- rank {rank} {failure}" for rank, failure in failures.items()))
        return results

    def stack(self, rank):
        path = Path(self.folder.name, f"stack{rank}")
        return path.read_text() if path.exists() else ""

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.folder.cleanup()


@atexit.register
def close():
    """Ends the ranks that were kept, which frees their memory."""
    while _pools:
        _pools.popitem()[1].close()


@functools.cache
def _load(path):
    """By path: pytest gives test files names that cannot be imported."""
    name = f"ranks_{Path(path).parent.name}_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(pipe, rank, world, backend, folder):
    stack = os.open(Path(folder, f"stack{rank}"), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    gc.freeze()  # or each collection would visit, and so copy, all that the server has imported
    gc.set_threshold(50_000)
    torch.set_num_threads(1)
    if _INTERPRETED:
        importlib.import_module("interpreter_shims")
        importlib.import_module("interpreter_caches")
    if _GPU:
        torch.cuda.set_device(0)
    dist.init_process_group(backend, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=world)
    with contextlib.suppress(EOFError):
        while True:
            path, name, payload = pipe.recv()
            try:
                function = getattr(_load(path), name)
                arguments, keywords = pickle.loads(payload)
                torch.manual_seed(0)
                answer = pickle.dumps((None, function(*arguments, **keywords)))
            except BaseException:  # pytest's own failures are no Exception
                answer = pickle.dumps((f"raised\n{traceback.format_exc()}", None))
            pipe.send_bytes(answer)
