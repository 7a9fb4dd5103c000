"""Index arithmetic as expressions over unbounded integers.

Sums, products and bitwise operations commute with wrapping, so an intermediate value may wrap harmlessly. A wrap shows
only where the bits are *read* as a number: by a comparison, a division, a widening cast or a pointer offset. Each such
use is a `read` node, and a kernel is free of overflow when every `read` that matters finds its operand within limits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from anymoe.check.overflow.ir import Type

Range = tuple[int, int]  # both ends included
Place = tuple[str, int]  # file and line
Lanes = tuple["Node", ...]  # an index into a tensor

LARGEST = 1 << 128  # a range keeps no end past this
HUGE = LARGEST**4  # stands for infinity: no operation with a kept end brings it back within LARGEST
ANY: Range = (-HUGE, HUGE)

# Variables. Their `args` give their range, but not their value.
LEAVES = {
    "index",  # a program id or a lane: takes every value in its range
    "count",  # a loop's iteration number, up to args[0]
    "loaded",  # an integer from memory
    "computed",  # an integer made from floating-point data
    "opaque",  # the result of an operation that is not modelled
    "some",  # one of args, in some lane or iteration
    "total",  # the sum of up to args[1] values of args[0]
}


@dataclass(frozen=True)
class Buffer:
    """What the analysis needs of a tensor argument. Sizes are in bytes."""

    name: str
    itemsize: int
    strides: tuple[int, ...]
    span: int  # from the first element to the end of the last
    room: int  # from the first element to the end of the storage


@dataclass(eq=False, repr=False)
class Node:
    op: str
    args: tuple["Node", ...] = ()
    value: Any = None  # a constant's number, a variable's range, a read's limits or a pointer's Buffer
    bits: int = 0  # the width in which the GPU computes it; 0 when that does not matter
    place: Place | None = None
    guards: tuple["Node", ...] = ()  # of a variable: what holds where its args are computed
    loops: tuple[object, ...] = ()  # of a variable: the loops in which it changes


@dataclass(eq=False)
class Value:
    """An SSA value: an expression for each lane, built when it is first asked for, so that most never are."""

    type: Type
    build: Callable[[Lanes], Node]
    known: dict[Lanes, Node] = field(default_factory=dict)

    def at(self, lanes: Lanes = ()) -> Node:
        lanes = lanes if self.type.shape else ()
        if lanes not in self.known:
            self.known.setdefault(lanes, self.build(lanes))  # a loop may have come back to it meanwhile
        return self.known[lanes]


@dataclass(frozen=True)
class Context:
    """Where in the kernel's control flow an operation stands."""

    conditions: tuple[Value, ...] = ()
    loops: tuple[object, ...] = ()
    caller: Place | None = None

    def given(self, *conditions: Value) -> "Context":
        return Context(self.conditions + conditions, self.loops, self.caller)

    def guards(self) -> tuple[Node, ...]:
        return tuple(condition.at() for condition in self.conditions)


@dataclass(frozen=True)
class Site:
    """An expression whose value must be the same on the GPU as in unbounded arithmetic, whenever its guards hold."""

    kind: str  # "address", "mask", "coordinate", "block offset", "branch" or "loop bound"
    root: Node
    guards: tuple[Node, ...]
    place: Place | None


class Graph:
    """Makes nodes. Equal expressions are one node, so that what a mask says of an index holds for the address too."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._lanes: dict[tuple[int, int], Node] = {}
        self.pending: list[Callable[[], None]] = []  # work that has to wait until the whole kernel has been read
        self.sites: list[Site] = []
        self.zero, self.one = self.constant(0), self.constant(1)

    def make(self, op: str, *args: Node, value: Any = None, bits: int = 0, place: Place | None = None) -> Node:
        key = (op, args, value, bits)
        if key not in self._nodes:
            self._nodes[key] = Node(op, args, value, bits, place)
        return self._nodes[key]

    def constant(self, number: int) -> Node:
        return self.make("constant", value=number)

    def negate(self, condition: Node) -> Node:
        return self.make("sub", self.one, condition)

    def read(self, node: Node, bits: int, place: Place | None, *, signed: bool = True) -> Node:
        """`node` as an operation sees it that takes `bits` bits for a number."""
        if bits <= 1:
            return node
        low, high = limits(bits)
        if signed:
            return self.make("read", node, value=(low, high), bits=bits, place=place)
        # The IR's integers have no sign, so a negative one may be an unsigned constant or a deliberate cast.
        return self.make("unsigned", node, value=(low, high - low), bits=bits, place=place)

    def lanes(self, shape: Sequence[int]) -> Lanes:
        """Variables that range over every element of a tensor."""
        return tuple(
            self._lanes.setdefault((axis, size), Node("index", value=(0, size - 1))) if size > 1 else self.zero
            for axis, size in enumerate(shape)
        )

    def variable(
        self, op: str, context: Context, args: Callable[[], Iterable[Node]] = tuple, bounds: Range = ANY
    ) -> Node:
        """A new variable. Its args are filled in later, since in a loop they may lead back to it."""
        node = Node(op, value=bounds, loops=context.loops)

        def fill() -> None:
            node.args, node.guards = tuple(args()), context.guards()

        self.pending.append(fill)
        return node

    def site(self, kind: str, root: Callable[[], Node], context: Context, place: Place | None) -> None:
        self.pending.append(lambda: self.sites.append(Site(kind, root(), context.guards(), place)))

    def finish(self) -> list[Site]:
        for work in self.pending:  # which grows meanwhile
            work()
        return self.sites


def limits(bits: int) -> Range:
    return (0, 1) if bits == 1 else (-(1 << bits - 1), (1 << bits - 1) - 1)


def cone(roots: Iterable[Node], *, whole: bool = False) -> list[Node]:
    """The nodes under `roots`, operands first. It stops at variables unless `whole`."""
    order, seen = [], set()
    stack = [(root, False) for root in roots]
    while stack:
        node, done = stack.pop()
        if done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if whole or node.op not in LEAVES:
                stack += [(arg, False) for arg in node.args + node.guards]
    return order


def dependents(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes` that are computed from one."""
    users = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    found, stack = set(), list(sources)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += users[node]
    return found


def conjuncts(condition: Node) -> list[Node]:
    parts, seen, stack = [], set(), [condition]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if node.op == "and" and node.bits == 1:
                stack += node.args[::-1]
            else:
                parts.append(node)
    return parts
