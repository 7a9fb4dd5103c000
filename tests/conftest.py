"""Tests that take the `device` fixture run on the GPU, on the PyTorch path or, with TRITON_INTERPRET=1, interpreted."""

import gc
import importlib
import os
from pathlib import Path

import pytest
import torch

from anymoe.ops.backend import forget_plans

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU = torch.cuda.is_available() and not INTERPRETED
CHECKER = Path(__file__).parent / "check"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the sweeps, and the tests that download")
    parser.addoption("--part", choices=["checker", "rest"], help="only the tests in tests/check, or only the others")


def pytest_configure(config):
    if INTERPRETED:
        importlib.import_module("interpreter_shims")
        importlib.import_module("interpreter_caches")
        config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning")  # numpy's, about inf and NaN
        config.addinivalue_line("filterwarnings", "ignore:Conversion of an array:DeprecationWarning")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so no collection of garbage need visit it: that took a tenth of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def in_part(path, config):
    return config.getoption("--part") in (None, "checker" if CHECKER in path.parents else "rest")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.suffix == ".py" and not in_part(collection_path, config) else None


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        swept = any(map(item.get_closest_marker, ("exhaustive", "hub"))) and not config.getoption("--exhaustive")
        return in_part(item.path, config) and not swept and ("device" in item.fixturenames or not INTERPRETED)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("kernels") and not (GPU or INTERPRETED):
            item.add_marker(pytest.mark.skip(reason="needs a GPU or TRITON_INTERPRET=1"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_plans():
    """A test may patch what a launcher reads, which no plan would notice."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture(autouse=True)
def _no_large_garbage(request):
    """Collections are rare here, and a cycle may hold a whole model."""
    yield
    if any(map(request.node.get_closest_marker, ("hub", "large"))):
        gc.collect()
