"""Has `torch.distributed.checkpoint` replace a checkpoint wholly or not at all, if the new one holds shares.

PyTorch writes over the old files, and removes the old `.metadata` before it renames the new. Here the files get new
names, the one rename replaces the `.metadata` that lists them, and the old files go last. Other saves pass through.
"""

import copy
import dataclasses
import functools
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from anymoe.parallel.switching import sync
from anymoe.parallel.wrappers import MESHES
from anymoe.private import wraps
from anymoe.private.torch import SAVE_CHECKPOINT, SAVE_IN_PROCESS, choose_writer, tree_leaves

Method = Callable[..., Any]
_WRITER, _MARK = "torch.distributed.checkpoint:FileSystemWriter", "anymoe_mark"


@dataclasses.dataclass
class _Mark:
    """On the writer or in the plan of a save that holds shares. `prefix` begins the names of a rank's files.

    It brings these hooks to a process that has sharded nothing: `async_save`'s, or a pipeline's dense stage.
    """

    prefix: str = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        follow_checkpoints()
        vars(self).update(state)


@functools.cache
def follow_checkpoints() -> None:
    from torch.distributed.checkpoint import FileSystemWriter

    def replaces(writer: Any) -> bool:
        """Whether the writer leaves one `.metadata` in a folder, in PyTorch's own way."""
        usual = all(getattr(type(writer), name) is getattr(FileSystemWriter, name) for name in ("write_data", "finish"))
        return usual and isinstance(writer.path, Path) and writer.use_collectives

    def overwrites(writer: Any) -> bool:
        return _MARK in vars(writer) and replaces(writer) and (writer.path / ".metadata").exists()

    @wraps(SAVE_CHECKPOINT)
    def save(original: Method, state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(storage_writer, FileSystemWriter) and _holds_shares(state_dict):
            setattr(storage_writer, _MARK, _Mark())
        return original(state_dict, storage_writer, *args, **kwargs)

    @wraps(SAVE_IN_PROCESS)
    def save_in_process(original: Method, self: Any, staged_state_dict: Any, **kwargs: Any) -> Any:
        if _holds_shares(staged_state_dict):
            writer = choose_writer(kwargs.get("storage_writer"), kwargs.get("checkpoint_id"))
            if isinstance(writer, FileSystemWriter):
                setattr(writer, _MARK, _Mark())
                kwargs["storage_writer"] = writer
        return original(self, staged_state_dict, **kwargs)

    @wraps(f"{_WRITER}.prepare_local_plan")
    def plan_here(original: Method, self: Any, plan: Any) -> Any:
        """An error in this step reaches every rank before any has written."""
        plan = original(self, plan)
        if _MARK in vars(self) and not replaces(self):
            _refuse_old_files(self)
        return dataclasses.replace(plan, storage_data=_Mark()) if overwrites(self) else plan

    @wraps(f"{_WRITER}.prepare_global_plan")
    def plan_for_all(original: Method, self: Any, plans: list[Any]) -> Any:
        if any(isinstance(plan.storage_data, _Mark) for plan in plans):
            plans = [dataclasses.replace(plan, storage_data=_Mark(f"__{rank}_")) for rank, plan in enumerate(plans)]
        return original(self, plans)

    @wraps(f"{_WRITER}.write_data")
    def write(original: Method, self: Any, plan: Any, planner: Any) -> Any:
        """The names are chosen here, since a planner may keep its plans from one save to the next."""
        if isinstance(plan.storage_data, _Mark):
            setattr(self, _MARK, plan.storage_data)
        if overwrites(self):
            plan = dataclasses.replace(plan, storage_data=_Mark(f"{plan.storage_data.prefix}{uuid.uuid4().hex[:8]}_"))
        return original(self, plan, planner)

    @wraps(f"{_WRITER}.finish")
    def finish(original: Method, self: Any, metadata: Any, results: list[list[Any]]) -> None:
        if not overwrites(self):
            original(self, metadata, results)
            return
        usual, self.fs = self.fs, copy.copy(self.fs)
        self.fs.rm_file, self.fs.rename = lambda _: None, _replace
        try:
            original(self, metadata, results)
        finally:
            self.fs = usual
        listed = {result.storage_data.relative_path for some in results for result in some}
        for path in self.path.glob("__*.distcp"):
            if path.name not in listed:
                path.unlink()


def _replace(new: Path, old: Path) -> None:
    sync(new)
    new.replace(old)
    sync(old.parent, files=False)


def _holds_shares(state: Any) -> bool:
    """By the ranks of a mesh's last dimension, since FSDP2 joins meshes and `async_save` copies them."""
    ours = [mesh.mesh.tolist() for mesh in MESHES.values()]
    meshes = {leaf.device_mesh for leaf in tree_leaves(state) if isinstance(leaf, DTensor)} if ours else ()
    return any(ranks in ours for mesh in meshes for ranks in mesh.mesh.reshape(-1, mesh.shape[-1]).tolist())


def _refuse_old_files(writer: Any) -> None:
    """Without collectives, other ranks may have written their own part of this save already."""
    names = {str(path).rpartition("/")[2] for path in writer.fs.ls(writer.path)}
    models = writer.use_collectives and any(name.endswith(".safetensors") for name in names)
    if models or not names.isdisjoint((".metadata", f"__{writer.rank}.metadata")):
        raise ValueError(
            f"{writer.path} holds a checkpoint, which this save would damage if it were cut short: save to a new "
            "folder, or to a local one with the default writer and use_collectives=True"
        )
