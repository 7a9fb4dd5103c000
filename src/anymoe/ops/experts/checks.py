"""What the arguments of `anymoe.experts` must be."""

from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.formats.projection import Projection
from anymoe.ops.arguments import FLOATS, INTEGERS, check_counts, check_stack, check_tensor


def check_step(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    epilogue: Epilogue | None,
    rows: int | None,
    fp8: str,
    trains: bool = False,
) -> None:
    """Takes what `steps.forward` does. Without an epilogue, the activation is the caller's own, of any width."""
    check_tensor("x", x, ("T", "H"), FLOATS)
    check_tensor("ids", ids, (x.shape[0], "k"), INTEGERS, x)
    check_tensor("weights", weights, ids.shape, FLOATS, x)
    check_stack("down", down.stack, ("E", x.shape[1], "I"), x)
    count, hidden, intermediate = down.stack.shape
    width = "N" if epilogue is None else intermediate * (2 if epilogue.gated else 1)
    check_stack("gate_up", gate_up.stack, (count, width, hidden), x)
    for name, projection in (("gate_up", gate_up), ("down", down)):
        (_, bias, a, b, *_, format, _), (_, outputs, inputs) = projection, projection.stack.shape
        if bias is not None:
            check_tensor(f"{name}_bias", bias, (count, outputs), (x.dtype,), x)
        if a is not None and b is not None:
            check_tensor(f"{name}_adapter[0]", a, (count, "r", inputs), FLOATS, x)
            check_tensor(f"{name}_adapter[1]", b, (count, outputs, a.shape[1]), FLOATS, x)
        if fp8 and format:
            raise ValueError(f"precision is {fp8!r}, but must be None, since {name} is packed as {format}")
    check_counts("ids", ids.numel(), "down", count)
