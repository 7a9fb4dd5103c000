"""A save over an old checkpoint that is cut short, at any moment, leaves the old one or the new one whole."""

import contextlib
import multiprocessing
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel.test_shard_wrappers import H, adam, build, dying, everyone, full, grid, launched, train
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard

import ranks
from anymoe.parallel import shard_experts

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@contextlib.contextmanager
def moments(folder):
    """Copies the folder as a kill would leave it, before each change that rank 0 makes there. Lists the copies."""
    copies, busy = folder.with_name("moments"), []

    def copying(function):
        def call(*args, **kwargs):
            if not busy and dist.get_rank() == 0:
                busy.append(True)
                with contextlib.suppress(shutil.Error):  # another rank has renamed a file meanwhile
                    shutil.copytree(folder, copies / f"{len(os.listdir(copies)):03}", symlinks=True)
                busy.clear()
            return function(*args, **kwargs)

        return call

    copies.mkdir(exist_ok=True)
    changes = {name: copying(getattr(os, name)) for name in ("rename", "replace", "link", "unlink", "fsync")}
    with mock.patch.multiple(os, **changes):
        yield (found := [])
    dist.barrier()
    found += [*sorted(copies.iterdir()), folder]


def old_and_then_new(seen, old=1.0, new=2.0):
    assert seen == [{old}] * seen.count({old}) + [{new}] * seen.count({new})
    assert (seen[0], seen[-1]) == ({old}, {new})


@torch.no_grad()
def filled(model, value):
    for weight in model.parameters():
        weight.fill_(value)
    return model.state_dict()


def values_in(folder):
    """As one process that has sharded nothing finds them."""
    dcp.load(state := build().state_dict(), checkpoint_id=folder, no_dist=True)
    return {value for tensor in state.values() for value in tensor.unique().tolist()}


def save_with_dcp(folder, way):
    mesh = grid(2 if way == "fsdp" else 1)
    model = shard_experts(build(), mesh["ep"], split="intermediate" if way == "intermediate" else "experts")
    if way == "fsdp":
        fully_shard(model[1].experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh)
    options = {"planner": dcp.DefaultSavePlanner(enable_plan_caching=True)} if way == "cached" else {}
    save = (lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()) if way == "thread" else dcp.save
    for value in (0.0, 1.0):
        save(filled(model, value), checkpoint_id=folder, **options)
    with moments(folder) as found:
        save(filled(model, 2.0), checkpoint_id=folder, **options)
    return found


@pytest.mark.parametrize(
    ("world", "way"),
    [
        (2, "plain"),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [(3, "intermediate"), (4, "fsdp"), (2, "thread"), (2, "cached")]
        ),
    ],
)
def test_every_moment_of_dcps_save(tmp_path, world, way):
    old_and_then_new([*map(values_in, ranks.run(world, save_with_dcp, tmp_path / "saved", way)[0])])
    assert len(list((tmp_path / "saved").iterdir())) == 1 + world


def killed_in_dcp(folder, rank, moment):
    model = shard_experts(build(), everyone())
    dcp.save(filled(model, 1.0), checkpoint_id=folder)
    with dying(rank, *{"writing": (torch, "save", 2), "renaming": (Path, "replace", 1)}[moment]):
        dcp.save(filled(model, 2.0), checkpoint_id=folder)


def save_again(folder):
    dcp.save(filled(shard_experts(build(), everyone()), 3.0), checkpoint_id=folder)


@exhaustive
@pytest.mark.parametrize(("rank", "moment"), [(1, "writing"), (0, "renaming")])
def test_a_rank_killed_in_dcps_save(tmp_path, rank, moment):
    ranks.run(2, killed_in_dcp, tmp_path, rank, moment, dies=[rank])
    assert values_in(tmp_path) == {1.0}
    ranks.run(2, save_again, tmp_path)
    assert values_in(tmp_path) == {3.0}
    assert len(list(tmp_path.iterdir())) == 3


def with_a_dense_stage(folder):
    """Rank 0, which leads the save, never calls `shard_experts`."""
    group = dist.new_group([1, 2])
    model = torch.nn.ModuleDict({"0": build()[0]} if dist.get_rank() == 0 else {"1": build()[1]})
    if dist.get_rank() != 0:
        shard_experts(model, dist.DeviceMesh.from_group(group, "cpu"))
    dcp.save(filled(model, 1.0), checkpoint_id=folder)
    with moments(folder) as found:
        dcp.save(filled(model, 2.0), checkpoint_id=folder)
    return found


@exhaustive
def test_a_rank_that_shards_nothing_saves_as_the_others(tmp_path):
    old_and_then_new([*map(values_in, ranks.run(3, with_a_dense_stage, tmp_path / "saved", fresh=True)[0])])


def in_another_process(folder):
    model, kind = shard_experts(build(), everyone()), AsyncCheckpointerType.PROCESS
    dcp.save(filled(model, 1.0), checkpoint_id=folder)
    before = set(os.listdir(folder))
    multiprocessing.current_process().daemon = False  # or it could have no child
    with launched():
        dcp.async_save(filled(model, 2.0), checkpoint_id=folder, async_checkpointer_type=kind).result()
    for child in multiprocessing.active_children():
        child.kill()
    return before


@exhaustive
def test_async_saves_process_writes_over_no_old_file(tmp_path):
    before, _ = ranks.run(2, in_another_process, tmp_path, fresh=True, timeout=300)
    assert before.intersection(os.listdir(tmp_path)) == {".metadata"}
    assert values_in(tmp_path) == {2.0}


def other_saves(folder):
    state = filled(shard_experts(build(), everyone()), 1.0)
    ways = {
        "apart": lambda: dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False),
        "hf": lambda: dcp.save(
            state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True)
        ),
    }
    for name, save in ways.items():
        save()
        before = {path: path.stat().st_mtime_ns for path in (folder / name).iterdir()}
        with pytest.raises((ValueError, dcp.CheckpointException), match="save to a new folder"):
            save()
        assert before == {path: path.stat().st_mtime_ns for path in (folder / name).iterdir()}
    for _ in range(2):
        dcp.save(build().state_dict(), checkpoint_id=folder / "whole")
    assert sorted(os.listdir(folder / "whole")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]


def test_other_writers_refuse_an_old_folder_and_other_models_pass_through(tmp_path):
    ranks.run(2, other_saves, tmp_path)


class Run:
    """Every part of accelerate's state holds one number."""

    def __init__(self, folder, numbered=False):
        from accelerate import Accelerator
        from accelerate.utils import ProjectConfiguration

        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=numbered, total_limit=1)
        self.accelerator, model = Accelerator(cpu=True, project_config=project), shard_experts(build(), everyone())
        self.model, self.optimizer = self.accelerator.prepare(model, adam(model))
        train(self.model, self.optimizer, torch.randn(1, 1, 4, H))
        self.accelerator.register_for_checkpointing(self)
        self.accelerator.register_save_state_pre_hook(self.write)
        self.accelerator.register_load_state_pre_hook(self.read)

    def state_dict(self):
        return self.registered

    def load_state_dict(self, state):
        self.registered = state

    def write(self, models, weights, folder):
        if self.accelerator.is_main_process:
            Path(folder, "hook").mkdir(exist_ok=True)
            Path(folder, "hook", "value").write_text(str(self.hooked))

    def read(self, models, folder):
        self.hooked = float(Path(folder, "hook", "value").read_text())

    def tensors(self):
        return [*self.model.parameters(), *(entry["exp_avg"] for entry in self.optimizer.state.values())]

    @torch.no_grad()
    def fill(self, value):
        self.registered = self.hooked = value
        torch.manual_seed(int(value))
        for tensor in self.tensors():
            tensor.fill_(value)
        return self.accelerator

    def values_in(self, folder, numbered=False):
        self.fill(0.0).project_configuration.set_directories(str(folder))
        self.accelerator.load_state(None if numbered else str(folder))
        found = {value for tensor in self.tensors() for value in full(tensor).unique().tolist()}
        return found | {self.registered, self.hooked, torch.initial_seed()}


@launched()
def save_state(folder, numbered, links):
    run = Run(folder, numbered)
    place = run.fill(1.0).save_state(str(folder))
    assert place == (folder / "checkpoints" / "checkpoint_0" if numbered else folder)
    (folder / "notes").touch()
    dist.barrier()
    before = [path.name[:13] for path in place.iterdir()]
    with mock.patch.object(os, "link", os.link if links else mock.Mock(side_effect=OSError)), moments(folder) as found:
        place = run.fill(2.0).save_state(str(folder))
    assert sorted(path.name[:13] for path in place.iterdir()) == sorted(before)
    assert not numbered or os.listdir(place.parent) == ["checkpoint_1"]
    found = found if links else [*found[::4], folder]
    old_and_then_new([run.values_in(copy, numbered) for copy in found])
    midway = [copy for copy in found if (copy / ".complete").exists()]
    dist.barrier()
    for copy in midway:  # a loader that knows nothing of ours fails, or finds one of the two
        if all((copy / name).exists() for name in ("optimizer.bin", "model.safetensors")):
            shutil.rmtree(copy / ".complete", ignore_errors=True)
            dist.barrier()
            assert run.values_in(copy) in ({1.0}, {2.0})


@exhaustive
@pytest.mark.parametrize(("numbered", "links"), [(False, True), (False, False), (True, True)])
def test_every_moment_of_save_state(tmp_path, numbered, links):
    ranks.run(2, save_state, tmp_path / "saved", numbered, links)


@launched()
def killed_in_the_last_renames(folder):
    run = Run(folder)
    run.fill(1.0).save_state(folder)
    with dying(0, os, "link", 3):
        run.fill(2.0).save_state(folder)


@launched()
def resume(folder):
    run = Run(folder)
    assert run.values_in(folder) == {2.0}
    with moments(folder) as found:
        run.fill(3.0).save_state(folder)
    old_and_then_new([run.values_in(copy) for copy in [*found[::4], folder]], 2.0, 3.0)
    assert not list(folder.glob(".*"))


@exhaustive
def test_a_rank_killed_as_save_state_moves_its_files_in(tmp_path):
    ranks.run(2, killed_in_the_last_renames, tmp_path / "saved", dies=[0])
    ranks.run(2, resume, tmp_path / "saved")


@launched()
def save_model(folder, safe):
    from accelerate import load_checkpoint_in_model

    run = Run(folder)
    run.fill(1.0).save_model(run.model, folder, "8KB", safe)
    with moments(folder) as found:
        run.fill(2.0).save_model(run.model, folder, "8KB", safe)
    seen = []
    for copy in found:
        load_checkpoint_in_model(whole := build(), str(copy))
        seen.append({value for weight in whole.parameters() for value in weight.unique().tolist()})
    old_and_then_new(seen)


@exhaustive
@pytest.mark.parametrize("safe", [True, False])
def test_every_moment_of_save_model(tmp_path, safe):
    ranks.run(2, save_model, tmp_path / "saved", safe)
