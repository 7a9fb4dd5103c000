"""Versions, GPUs and peer access."""

import importlib
import os
import platform
import shutil
from importlib import metadata

import torch

from anymoe.doctor.report import Report, summary
from anymoe.targets import TARGETS, release

_OLDEST = {"torch": (2, 11), "triton": (3, 6), "transformers": (5, 27)}
_GET_TORCH = "Install a build of PyTorch for this GPU, as chosen at pytorch.org/get-started."


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def add_versions(report: Report) -> None:
    try:  # by import, since ROCm's package has another name
        triton, failure = importlib.import_module("triton").__version__, None
    except Exception as error:
        triton, failure = None, summary(error)
    report.versions = {
        "anymoe": _installed("anymoe"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "transformers": _installed("transformers"),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    for name, oldest in _OLDEST.items():
        if (version := report.versions[name]) and release(version) < oldest:
            needed = ".".join(map(str, oldest))
            report.fault(f"{name} is {version}, but must be {needed} or later", f"Upgrade {name}.")
    if failure and torch.cuda.is_available():
        report.fault(
            f"there is a GPU, but Triton cannot be imported: {failure}",
            "Reinstall PyTorch's GPU build, which brings the Triton that matches it.",
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        report.fault("TRITON_INTERPRET is 1, so the kernels would run in Python, very slowly", "Unset it.")


def add_gpus(report: Report) -> None:
    if not torch.cuda.is_available():
        _explain_absence(report)
        return
    count = torch.cuda.device_count()
    for index in range(count):
        found = torch.cuda.get_device_properties(index)
        target = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
        gpu = {"index": index, "name": found.name, "target": target, "memory_gib": found.total_memory / 2**30}
        report.gpus.append(gpu)
        if not torch.version.hip and found.major < 8:
            report.fault(
                f"GPU {index} is {target}, but Triton needs sm_80 or later", "Hide it with CUDA_VISIBLE_DEVICES."
            )
        elif target not in TARGETS:
            report.warn(
                f"GPU {index} is {target}, which anymoe has no tiles for",
                "It gets cautious ones. Trust the self-test for its results, and `anymoe bench` for its speed.",
            )
        elif (triton := report.versions.get("triton")) and (cause := TARGETS[target].too_old(triton)):
            report.fault(f"{cause}, which GPU {index} is", "Upgrade PyTorch, which brings a newer Triton.")
    report.peer_access = [
        [i == j or torch.cuda.can_device_access_peer(i, j) for j in range(count)] for i in range(count)
    ]
    if not all(map(all, report.peer_access)):
        report.warn(
            "some GPUs have no peer access to each other, as is usual for GeForce cards",
            "Nothing needs changing: between them, transport='auto' takes the collective transport.",
        )


def _explain_absence(report: Report) -> None:
    """No GPU is fine, unless there seems to be one that PyTorch does not see."""
    tool = next(filter(shutil.which, ("nvidia-smi", "amd-smi", "rocm-smi")), None)
    if tool is None:
        return
    hidden = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
    if not (torch.version.cuda or torch.version.hip):
        report.warn(f"{tool} is installed, but this PyTorch is built for the CPU alone", _GET_TORCH)
    elif hidden:
        report.warn(f"PyTorch sees no GPU, and {hidden[0]} is {os.environ[hidden[0]]!r}", "Unset it to use the GPUs.")
    else:
        report.warn(
            f"{tool} is installed, but PyTorch sees no GPU",
            f"Run {tool}. If it lists one, its driver may be older than this PyTorch needs: upgrade the driver.",
        )
