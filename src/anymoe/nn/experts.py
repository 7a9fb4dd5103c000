"""The experts: the routed ones as stacked weights, and the shared one that sees every token."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from anymoe.activation import find_activation
from anymoe.nn.arguments import check_sizes, check_tensors, flatten_choices, flatten_tokens
from anymoe.nn.stacks import DESCRIBERS, AnyActivation, Layout, run_experts
from anymoe.ops import plain
from anymoe.ops.arguments import as_epilogue, check_precision
from anymoe.ops.dense import call_invariantly
from anymoe.private.torch import unsafe_view


def _projected_width(intermediate: int, activation: AnyActivation, gated: bool | None) -> int:
    """How many columns the activation takes. A callable cannot say, so it counts as gated unless `gated` is False."""
    if not callable(activation):
        known = find_activation(activation).gated
        if gated not in (None, known):
            raise ValueError(f"gated is {gated}, but must be {known} or None for activation {activation!r}")
        gated = known
    return intermediate if gated is False else 2 * intermediate


@contextlib.contextmanager
def own_draws(weight: Tensor) -> Iterator[None]:
    """Within it, each share of a DTensor on CPUs gets random numbers of its own, as PyTorch arranges only on GPUs.

    Afterwards ranks that had one seed are still in step.
    """
    mesh = getattr(weight, "device_mesh", None)
    if mesh is None or weight.device.type != "cpu" or mesh.size() == 1:
        yield
        return
    place, placements = mesh.get_coordinate(), weight.placements  # type: ignore[attr-defined]
    share = sum(
        place[dim] * math.prod(mesh.shape[:dim]) for dim, cut in enumerate(placements) if not cut.is_replicate()
    )
    seed = int(torch.randint(2**31, (), device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + share)
        yield


class Experts(nn.Module):
    """The weights of `anymoe.experts`.

    Attributes:
        gate_up_proj: [E,2I,H], gate half first; [E,I,H] when there is no gate.
        down_proj: [E,H,I].
        gate_up_proj_bias, down_proj_bias: [E,2I] and [E,H] with `bias=True`, else None.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        activation: AnyActivation = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        weight_input: bool = False,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, intermediate=intermediate, num_experts=num_experts)
        self.hidden, self.intermediate, self.num_experts = hidden, intermediate, num_experts
        check_precision(precision)
        self.activation, self.weight_input, self.precision = activation, weight_input, precision
        width = _projected_width(intermediate, activation, gated)

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = stack(width, hidden)
        self.down_proj = stack(hidden, intermediate)
        self.gate_up_proj_bias = stack(width) if bias else None
        self.down_proj_bias = stack(hidden) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each expert as `nn.Linear` starts."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = (self.intermediate if name.startswith("down") else self.hidden) ** -0.5
            with own_draws(parameter):
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum [..., H] of the experts that ids [..., k] names for x [..., H]."""
        check_tensors(ids=ids, weights=weights)
        tokens = flatten_tokens(x, self.hidden)
        if ids.ndim != x.ndim:
            raise ValueError(f"ids has shape {list(ids.shape)}, but must be [..., k] to go with x, {list(x.shape)}")
        top_k = ids.shape[-1]
        ids, weights = flatten_choices("ids", ids, x, top_k), flatten_choices("weights", weights, x, top_k)
        y = run_experts(self, self._layout(), tokens, ids, weights)
        # As `matmul` ends: FSDP2 loses its hook on a view's in-place use.
        return unsafe_view(y, x.shape)

    def _layout(self) -> Layout:
        return Layout(
            self.activation,
            gated=self.gate_up_proj.shape[1] != self.down_proj.shape[2],
            biased=self.down_proj_bias is not None or self.gate_up_proj_bias is not None,
            weight_input=self.weight_input,
            precision=self.precision,
        )

    def extra_repr(self) -> str:
        return (
            f"hidden={self.hidden}, intermediate={self.intermediate}, num_experts={self.num_experts}, "
            f"activation={self.activation!r}, bias={self.down_proj_bias is not None}, precision={self.precision!r}"
        )


DESCRIBERS.append(lambda module: module._layout() if isinstance(module, Experts) else None)


class SharedExpert(nn.Module):
    """One expert that every token visits. It needs no sorting, so plain linear layers serve it best."""

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        activation: AnyActivation,
        gated: bool | None,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        width = _projected_width(intermediate, activation, gated)
        self.activation = activation if callable(activation) else find_activation(activation)
        self.gate_up_proj = nn.Linear(hidden, width, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate, hidden, bias, device, dtype)

    def reset_parameters(self) -> None:
        self.gate_up_proj.reset_parameters()
        self.down_proj.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return call_invariantly(self._layers, flatten_tokens(x, self.gate_up_proj.in_features)).reshape(x.shape)

    def _layers(self, tokens: Tensor) -> Tensor:
        projected = self.gate_up_proj(tokens)
        if callable(self.activation):
            return self.down_proj(self.activation(projected))
        return self.down_proj(plain.activate(projected, as_epilogue(self.activation)))
