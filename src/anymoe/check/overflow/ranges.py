"""Interval arithmetic: forwards from operands to results, and backwards from what a guard says of a result."""

import operator
from collections.abc import Iterable, Mapping

from anymoe.check.overflow.graph import ANY, HUGE, LARGEST, LEAVES, Node, Range, cone

Box = dict[Node, Range]
TRUE: Range = (1, 1)
FALSE: Range = (0, 0)

_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ROUNDS = 6  # narrowing can creep for ever, and stopping early only loses precision
_MOST_BITS = 1 << 14  # of an exact value; each squaring doubles them


def hull(numbers: Iterable[int]) -> Range:
    numbers = list(numbers)
    return min(numbers), max(numbers)


def loosened(low: int, high: int) -> Range:
    """A range that holds this one, and whose ends are within LARGEST or infinite. An end only ever moves outwards."""
    if low >= -LARGEST and high <= LARGEST:
        return low, high
    return -HUGE if low < -LARGEST else min(low, LARGEST), HUGE if high > LARGEST else max(high, -LARGEST)


def forward(node: Node, args: list[Range]) -> Range:
    """The range of a node, given its operands'."""
    return loosened(*_apply(node, args))


def _apply(node: Node, args: list[Range]) -> Range:
    """Exact when the operands are single numbers."""
    op = node.op
    if op == "constant":
        return node.value, node.value
    if op == "pointer":
        return 0, 0  # an address is an offset in bytes from its tensor's start
    (a, b), (c, d) = args[0], args[-1]
    if op in ("same", "read"):
        return a, b
    if op == "add":
        return a + c, b + d
    if op == "sub":
        return a - d, b - c
    if op == "mul":
        return hull((a * c, a * d, b * c, b * d))
    if op == "lt":
        return int(b < c), int(a < d)
    if op == "le":
        return int(b <= c), int(a <= d)
    if op == "eq":
        return int(a == b == c == d), int(a <= d and c <= b)
    if op == "select":
        return args[1] if a == 1 else args[2] if b == 0 else hull(args[1] + args[2])
    if op == "min":
        return min(a, c), min(b, d)
    if op == "max":
        return max(a, c), max(b, d)
    if op == "unsigned":
        size = 1 << node.bits
        return (a, b) if a >= 0 else (a + size, b + size) if b < 0 else (min(0, a + size), max(b, size - 1))
    if op == "power":
        return 1 << _shift(a), 1 << _shift(b)
    if op == "shr":
        return hull(x >> _shift(y) for x in (a, b) for y in (c, d))
    if op in _BITWISE:
        return _bitwise(op, a, b, c, d)
    divisors = [y for y in (c, d, -1, 1) if c <= y <= d and y]
    if not divisors:
        return 0, 0  # the GPU's result is undefined, and no overflow
    if op == "div":
        return hull(_divide(x, y) for x in (a, b) for y in divisors)
    if c == d and _divide(a, c) == _divide(b, c):  # a remainder, within one period
        return a - _divide(a, c) * c, b - _divide(a, c) * c
    most = max(-c, d) - 1
    return max(min(a, 0), -most), min(max(b, 0), most)


def _shift(amount: int) -> int:
    return min(max(amount, 0), 64)


def _divide(x: int, y: int) -> int:
    """Division that rounds towards zero."""
    return x // y if (x < 0) == (y < 0) else -(-x // y)


def _bitwise(op: str, a: int, b: int, c: int, d: int) -> Range:
    if a == b and c == d:
        return (_BITWISE[op](a, c),) * 2
    if min(a, c) >= 0 and max(b, d) <= 1:
        return hull(_BITWISE[op](x, y) for x in (a, b) for y in (c, d))
    if op == "and" and max(a, c) >= 0:
        return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
    size = 1 << max(b, d, ~a, ~c).bit_length()
    return (0, min(size - 1, b + d)) if min(a, c) >= 0 else (-size, size - 1)


def _backward(node: Node, result: Range, args: list[Range]) -> list[Range]:
    """What the operands must lie in for the result to."""
    op, (low, high) = node.op, result
    (a, b), (c, d) = args[0], args[-1]
    if op in ("same", "read") or (op == "unsigned" and a >= 0):
        return [result]
    if op == "unsigned" and a >= node.value[0] and high < a + (1 << node.bits):
        return [result]
    if op == "add":
        return [(low - d, high - c), (low - b, high - a)]
    if op == "sub":
        return [(low + c, high + d), (a - high, b - low)]
    if op == "mul":
        return [_factor(result, args[1]), _factor(result, args[0])]
    if op in ("lt", "le") and low == high:
        gap = int((op == "lt") == (low == 1))
        return [(-HUGE, d - gap), (a + gap, HUGE)] if low else [(c + gap, HUGE), (-HUGE, b - gap)]
    if op == "eq" and low == high:
        return args[::-1] if low else [_without(args[0], args[1]), _without(args[1], args[0])]
    if op == "select":
        yes, no = (x[0] <= high and low <= x[1] for x in args[1:])
        condition = (max(a, int(not no)), min(b, int(yes)))
        return [condition, result if condition == TRUE else ANY, result if condition == FALSE else ANY]
    if op == "min":
        return [(low, high if c > high else HUGE), (low, high if a > high else HUGE)]
    if op == "max":
        return [(low if d < low else -HUGE, high), (low if b < low else -HUGE, high)]
    if op in ("and", "or") and node.bits == 1 and low == high:
        neutral = TRUE if op == "and" else FALSE
        return [result if neutral in (result, other) else ANY for other in args[::-1]]
    if op == "xor" and node.bits == 1 and low == high:
        return [(low ^ x, low ^ x) if x == y else ANY for x, y in args[::-1]]
    if op in ("div", "shr") and c == d > 0:
        by = c if op == "div" else 1 << _shift(c)
        return [(low * by - (by - 1) * (op == "div" and low <= 0), high * by + by - 1)]
    return []


def _factor(product: Range, other: Range) -> Range:
    if other[0] <= 0 <= other[1]:
        return ANY
    return min(-(-x // y) for x in product for y in other), max(x // y for x in product for y in other)


def _without(bounds: Range, excluded: Range) -> Range:
    return bounds[0] + (excluded == (bounds[0],) * 2), bounds[1] - (excluded == (bounds[1],) * 2)


def narrow(order: list[Node], box: Box) -> Box | None:
    """Shrinks the box without losing a point that satisfies it; None when there is no such point.

    `order` is a cone, and `box` holds a range for each of its variables and for any other node that is constrained.
    """
    box = dict(box)
    for _ in range(_ROUNDS):
        tight = set()  # nodes known more precisely than their operands explain
        for node in order:
            if node.op not in LEAVES:
                found = forward(node, [box[arg] for arg in node.args])
                low, high = box.setdefault(node, found)
                box[node] = low, high = max(low, found[0]), min(high, found[1])
                if low > high:
                    return None
                if (low, high) != found:
                    tight.add(node)
        changed = False
        for node in reversed(order):
            if node in tight and node.args and node.op not in LEAVES:
                wanted = _backward(node, box[node], [box[arg] for arg in node.args])
                for arg, bounds in zip(node.args, wanted, strict=False):
                    old, (low, high) = box[arg], loosened(*bounds)
                    new = max(old[0], low), min(old[1], high)
                    if new[0] > new[1]:
                        return None
                    if new != old:
                        box[arg], changed = new, True
                        tight.add(arg)
        if not changed:
            break
    return box


def evaluate(roots: Iterable[Node], point: Mapping[Node, Range], *, wrap: bool) -> dict[Node, int]:
    """Every value under `roots` at one point: in unbounded arithmetic, or with `wrap` as the GPU reads them.

    Raises:
        OverflowError: if one is too large to write down.
    """
    values: dict[Node, int] = {}
    for node in cone(roots):
        args = [(values[arg],) * 2 for arg in node.args] if node.op not in LEAVES else []
        number = point[node][0] if node.op in LEAVES else _apply(node, args)[0]
        if number.bit_length() > _MOST_BITS:
            raise OverflowError
        if wrap and node.op in ("read", "unsigned"):
            low = node.value[0] if node.op == "read" else 0
            number = (number - low) % (1 << node.bits) + low
        values[node] = number
    return values
