import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import anymoe
from anymoe.cli import app
from anymoe.targets import TARGETS, find_target


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_loads_no_kernel_and_touches_no_gpu():
    code = """
import sys, anymoe, anymoe.cli
print(sorted({"torch", "triton", "transformers"} & sys.modules.keys()), end=" ")
anymoe.experts, anymoe.nn.MoE
import torch
print("anymoe.kernels" in sys.modules, torch.cuda.is_initialized())
"""
    assert python(code) == "[] False False"


def test_the_cpu_path_trains_and_compiles_without_triton():
    """The compiled function is also the first to touch the package's names, which load on demand."""
    code = """
import sys
sys.modules["triton"] = None
import torch, anymoe

@torch.compile(fullgraph=True, backend="aot_eager")
def layer(x, gate_up, down):
    return anymoe.experts(x, *anymoe.route(x[:, :2], 2), gate_up, down, activation=anymoe.Activation("relu", False))

x = torch.ones(3, 4, requires_grad=True)
y = layer(x, torch.ones(2, 5, 4), torch.ones(2, 4, 5))
y.sum().backward()
print(y.unique().item(), x.grad.unique().item())
"""
    assert python(code) == "20.0 20.0"


def test_every_public_name_loads():
    assert all(getattr(anymoe, name) is not None for name in dir(anymoe))
    assert not hasattr(anymoe, "missing")


def test_the_command_shows_its_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"anymoe {version('anymoe')}\n"


def test_help_spells_options_out_at_80_columns():
    assert "--repetition-penalty" in CliRunner().invoke(app, ["generate", "-h"], env={"COLUMNS": "80"}).stdout


def test_targets_are_found_by_architecture_or_product():
    assert find_target("RTX 5090") is find_target("sm_120") is TARGETS["sm_120"]
    with pytest.raises(ValueError, match=r"unknown target 'voodoo2'.*gfx942 \(mi300x"):
        find_target("voodoo2")
