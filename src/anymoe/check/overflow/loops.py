"""Loop-carried values as functions of the iteration number, so that no loop is ever unrolled."""

from collections.abc import Callable
from functools import cache, cached_property

from anymoe.check.overflow.graph import HUGE, Context, Graph, Lanes, Node, Value, cone, conjuncts
from anymoe.check.overflow.ir import Type

Pair = tuple[Node | None, Node | None]


class Loop:
    """A `for` or a `while`. Whoever walks its body sets `body`, `yields` and `count_trips`."""

    count_trips: Callable[[], Node]
    yields: list[Value]

    def __init__(self, graph: Graph, outside: Context, initial: list[Value]) -> None:
        self.graph, self.outside, self.initial = graph, outside, initial
        self.inside = self.body = Context(outside.conditions, (*outside.loops, self), outside.caller)
        self._line = cache(self._find_line)
        self.iteration = graph.variable("count", self.inside, lambda: [self.trips])
        self.carried = [self._carried(index) for index in range(len(initial))]
        self.results = [self._result(index) for index in range(len(initial))]

    @cached_property
    def trips(self) -> Node:
        return self.count_trips()

    def when(self, op: str) -> Value:
        """The condition that compares the iteration number with the number of trips."""
        return Value(Type(bits=1), lambda _: self.graph.make(op, self.iteration, self.trips, bits=1))

    def steps(self, distance: Node, step: Node) -> Node:
        """How many steps it takes to cover a distance."""
        make, one = self.graph.make, self.graph.one
        step = make("max", step, one)
        return make("max", make("div", make("add", distance, make("sub", step, one)), step), self.graph.zero)

    def trips_while(self, condition: Node) -> Node:
        """The first iteration in which the condition fails: exact for comparisons that are linear in the iteration."""
        graph, make = self.graph, self.graph.make
        trips = forever = graph.constant(HUGE)
        for part in conjuncts(condition):
            line = self._line(make("sub", *part.args)) if part.op in ("lt", "le") else None
            if line is None:
                bound = Node("opaque", (part,), (0, HUGE), loops=self.outside.loops)
            else:
                distance = make("sub", graph.one if part.op == "le" else graph.zero, line[0])
                bound = make("select", make("lt", graph.zero, line[1]), self.steps(distance, line[1]), forever)
                bound = make("select", make("lt", graph.zero, distance), bound, graph.zero)
            trips = make("min", trips, bound)
        return trips

    def _carried(self, index: int) -> Value:
        def build(lanes: Lanes) -> Node:
            self.initial[index].at(lanes)  # first, since an enclosing loop may need this very value resolved
            if lanes not in value.known:
                node = value.known[lanes] = Node("opaque", loops=self.inside.loops)
                node.args = (self._after(self.iteration, index, lanes, self.inside),)
                node.op = "same"
            return value.known[lanes]

        value = Value(self.initial[index].type, build)
        return value

    def _result(self, index: int) -> Value:
        return Value(self.initial[index].type, lambda lanes: self._after(None, index, lanes, self.outside))

    def _after(self, count: Node | None, index: int, lanes: Lanes, context: Context) -> Node:
        """A carried value after `count` iterations, or after them all."""
        graph, start = self.graph, self.initial[index].at(lanes)
        current = self.carried[index].at(lanes)
        following = self.yields[index].at(lanes)
        step, restart = self._split(following, current, start, {})
        summary = Context(self.body.conditions, context.loops)
        if restart is not None:
            first, other = start, restart
            start = graph.variable("some", Context(self.outside.conditions, context.loops), lambda: [first, again])
            again = graph.variable("some", summary, lambda: [other])
        if step is None:
            return start
        if restart is None and not self._varies(step):
            growth = graph.make("mul", self.trips if count is None else count, step)
        else:
            growth = graph.variable("total", summary, lambda: [step, self.trips])
        return graph.make("add", start, growth, value="carried", bits=following.bits, place=following.place)

    def _split(self, node: Node, current: Node, start: Node, known: dict[Node, Pair]) -> Pair:
        """(step, restart): `node` is either `current + step` or `restart`. None where that cannot be."""
        if node is current:
            return self.graph.zero, None
        if node in known:
            return known[node]
        make, zero = self.graph.make, self.graph.zero
        found: Pair = None, node
        if node.op == "same":
            inner = self._split(node.args[0], current, start, known)
            found = inner if inner[0] else found
        elif node.op == "select":
            (yes, yes_restart), (no, no_restart) = (self._split(arg, current, start, known) for arg in node.args[1:])
            if yes or no:
                restart = make("select", node.args[0], yes_restart or start, no_restart or start)
                found = make("select", node.args[0], yes or zero, no or zero), (yes_restart or no_restart) and restart
        elif node.op in ("add", "sub"):
            for side, other in [node.args, node.args[::-1]][: 2 if node.op == "add" else 1]:
                step, again = self._split(side, current, start, known)
                if step:
                    found = make(node.op, step, other), again and make(node.op, again, other)
                    break
        known[node] = found
        return found

    def _varies(self, node: Node) -> bool:
        return any(self in part.loops for part in cone([node]))

    def _find_line(self, node: Node) -> tuple[Node, Node] | None:
        """(a, b) such that `node` is `a + b * iteration`."""
        make = self.graph.make
        if node is self.iteration:
            return self.graph.zero, self.graph.one
        if not self._varies(node):
            return node, self.graph.zero
        if node.op in ("same", "read"):
            return self._line(node.args[0])
        if node.op in ("add", "sub", "mul"):
            left, right = (self._line(arg) for arg in node.args)
            if left and right and node.op != "mul":
                return make(node.op, left[0], right[0]), make(node.op, left[1], right[1])
            for line, factor in ((left, node.args[1]), (right, node.args[0])):
                if line and node.op == "mul" and not self._varies(factor):
                    return make("mul", line[0], factor), make("mul", line[1], factor)
        return None
