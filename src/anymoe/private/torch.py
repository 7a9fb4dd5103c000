"""PyTorch's private names. Those of optional or slowly imported parts are looked up when they are first used."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from anymoe.private import require

assume = require("torch:_check")  # tells a compiler what it cannot work out about a size
unsafe_view = require("torch:ops.aten._unsafe_view")  # a view that autograd does not know for one
make_subclass = require("torch:Tensor._make_subclass")  # which, unlike `as_subclass`, no dispatch mode sees
subclasses_heard = require("torch._C:_EnableTorchFunction")  # a context, since a subclass's `backward` silences all
forward_gradients = require("torch._C:_is_fwd_grad_enabled")
foreach_norm = require("torch:_foreach_norm")
take_in_foreach = require("torch.utils._foreach_utils:_foreach_supported_types.append")  # a subclass of Tensor
gradient_hooks = require("torch:Tensor._post_accumulate_grad_hooks")  # a descriptor
JOIN_MESHES = "torch.distributed.device_mesh:DeviceMesh._concatenate"  # for `wraps`
PACK_GRADIENTS = "torch.distributed.fsdp._fully_shard._fsdp_collectives:foreach_reduce_scatter_copy_in"
SAVE_CHECKPOINT = "torch.distributed.checkpoint.state_dict_saver:_save_state_dict"  # where every save comes
SAVE_IN_PROCESS = "torch.distributed.checkpoint._async_process_executor:_AsyncCheckpointProcess.save"
saving_hooks = functools.partial(require("torch._C._autograd:_top_saved_tensors_default_hooks"), True)  # the innermost
tree_leaves = require("torch.utils._pytree:tree_leaves")

WRAPPER_CHECKPOINT = "checkpoint_fn"  # on a `checkpoint_wrapper`
ORDINARY_TYPES = (Tensor, nn.Parameter)

_once = functools.cache(require)
_backward_pass = require("torch._C:_current_graph_task_id")
_keys_of = require("torch._C:_dispatch_keys")
_transforms = require("torch._C:_are_functorch_transforms_active")
_modes = require("torch._C:_len_torch_dispatch_stack")
_early_modes = require("torch._ops:_len_torch_dispatch_stack_pre_dispatch")
_tracing = require("torch._C:_is_tracing")
_forward_ad = require("torch.autograd:forward_ad")
require("torch.autograd.forward_ad:_current_level")
_version = require("torch:Tensor._version")
_free_saved = require("torch._C:_FunctionBase.maybe_clear_saved_tensors")
require("torch.nn:Module._apply")
require("torch.nn:Module._load_from_state_dict")

# Any other key marks a tensor whose memory is not its values: a meta, negated, batched or all-zero one, for instance.
_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_key_sets = (require("torch._C:DispatchKeySet")(require(f"torch._C:DispatchKey.{key}")) for key in _KEYS)
_USUAL = functools.reduce(operator.or_, (keys.raw_repr() for keys in _key_sets))


def watched() -> bool:
    """Whether a compiler, a tracer, a transform, a dispatch mode or forward-mode autograd is looking on."""
    if torch.compiler.is_compiling() or _tracing() or _transforms() or _modes() or _early_modes():
        return True
    return in_forward_mode()


def in_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


def ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is just the values in its memory."""
    return type(tensor) in ORDINARY_TYPES and not _keys_of(tensor).raw_repr() & ~_USUAL


def in_backward() -> bool:
    return _backward_pass() != -1


def free_saved_tensors(ctx: Any) -> None:
    """Lets go of them before an autograd node's backward ends, unless the graph is to be retained."""
    if not watched():
        _free_saved(ctx)


def quick_allocator(device: torch.device) -> Callable[..., Tensor] | None:
    """Inductor's `empty(shape, strides, dtype)` on the current GPU, in a third of the time of `torch.empty`."""
    return require("torch._C:_dynamo.guards._empty_strided_cuda") if device.type == "cuda" else None


def writes(tensor: Tensor) -> int:
    """How often the tensor, or one that shares its count, has been changed in place."""
    return _version.__get__(tensor)


class UncastBuffers(nn.Module):
    """A module whose own buffers move with it but are never cast, and which hears when a state dict has been loaded."""

    def after_loading(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in buffers.items():
            if (new := getattr(self, name)).dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.after_loading()


def dtensor_parts() -> tuple[Callable[..., Any], ...]:
    """A DTensor's values; its layout; and one made of those, without the constructor's slow care for the compiler."""
    kind, new = require("torch.distributed.tensor:DTensor"), require("torch:Tensor._dtensor__new__")
    values, spec = (require(f"torch.distributed.tensor:DTensor.{name}") for name in ("_local_tensor", "_spec"))

    def assemble(local: Tensor, layout: Any) -> Any:
        spread = new(kind, local, layout, requires_grad=False)
        values.__set__(spread, local)
        spec.__set__(spread, layout)
        return spread

    return values.__get__, spec.__get__, assemble


def ignored_by_ddp(ddp: Any) -> set[str]:
    """The names that a DistributedDataParallel which is being built will leave alone. More may be added."""
    return ddp.parameters_to_ignore


def keep_from_ddp(ddp: Any, name: str, tensor: Tensor) -> None:
    ignored_by_ddp(ddp).update((name, name.lstrip(".")))  # it spells those of its own module both ways
    ddp._module_parameters = [weight for weight in ddp._module_parameters if weight is not tensor]


def syncs(ddp: Any) -> bool:
    """Whether this backward pass is outside `no_sync`."""
    return ddp.require_backward_grad_sync or ddp.require_forward_param_sync


def groups_of(wrapper: Any) -> list[Any]:
    """DDP's process group, or the first FSDP's with that of its hybrid form. Either may be None."""
    return [getattr(wrapper, name, None) for name in ("process_group", "_inter_node_pg")]


def choose_writer(given: Any, checkpoint_id: Any) -> Any:
    """The one that `torch.distributed.checkpoint.save` would use."""
    return require("torch.distributed.checkpoint._storage_utils:_storage_setup")(given, checkpoint_id)


def symmetric_buffer(size: int, device: torch.device) -> Tensor:
    """Not from PyTorch's pool: if it gave one rank an old block and another a new one, they would never meet."""
    allocate = require("torch._C._distributed_c10d:_SymmetricMemory.empty_strided_p2p")
    return allocate((size,), (1,), torch.uint8, device)


def map_symmetric(buffer: Tensor, group: Any) -> tuple[list[int], object]:
    """Every rank's buffer as an address in this process, and what keeps those valid."""
    handle = require("torch.distributed._symmetric_memory:rendezvous")(buffer, group)
    return list(handle.buffer_ptrs), handle


def watchdog_seconds(group: Any, device: torch.device) -> float:
    """How long an NCCL group now lets a collective take before it ends the process."""
    backend = _once("torch.distributed:ProcessGroup._get_backend")(group, device)
    return _once("torch._C._distributed_c10d:Backend.Options._timeout").__get__(backend.options).total_seconds()


def order_as_effect(operator: Any) -> None:
    """Has compilers keep every call of a custom operator, in order. It then cannot be used inside a checkpoint."""
    operator.register_effect(require("torch._library.effects:EffectType.ORDERED"))


@torch.compiler.assume_constant_result
def tracing_a_region() -> bool:
    """Whether Dynamo is inside a checkpoint or the like."""
    tracer = require("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx().output.current_tracer
    return tracer.parent is not None


def with_side_effects(function: Callable[[], Tensor]) -> Tensor:
    """Calls it. Inside a checkpoint Dynamo refuses any change of state, even one that the function undoes."""
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function)
    return function()


def order_in_inductor(operators: Iterable[Any]) -> None:
    """Has Inductor run every call of these operators, in the order of its graph. Importing it takes seconds."""
    ir, state = require("torch._inductor.ir"), require("torch._inductor.virtualized:V")
    fallback, lowerings = (require(f"torch._inductor.lowering:{name}") for name in ("fallback_handler", "lowerings"))
    latest: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by graph

    def lower(operator: Any, *args: Any) -> Any:
        result, graph = fallback(operator, add_to_fallback_set=False)(*args), state.graph
        kernel = next(step for step in reversed(graph.operations) if isinstance(step, ir.FallbackKernel))
        kernel.has_side_effects = lambda: True
        tensors = [value for value in tree_leaves((args, result)) if isinstance(value, ir.IRNode)]
        if any(ir.get_device_type(tensor) == "cpu" for tensor in tensors):
            graph.disable_cudagraphs_reason = "anymoe's collective transport, whose splits a replay would not read"
        if graph in latest:
            graph.additional_buffer_deps[kernel.get_operation_name()].add(latest[graph])
        latest[graph] = kernel.get_name()
        return result

    for one in operators:
        lowerings.setdefault(one, functools.partial(lower, one))
