"""Ranges for a kernel's variables, and the search for a point that satisfies a set of constraints."""

import random
from collections import Counter
from collections.abc import Callable, Mapping

from anymoe.check.overflow.graph import ANY, HUGE, LARGEST, LEAVES, Node, Range, cone
from anymoe.check.overflow.ranges import TRUE, Box, hull, loosened, narrow

_SUMMARIES = ("count", "some", "total")
_DIVES, _SPLITS = 12, 300  # the effort after which a search gives up
_EFFORT = 30_000  # and less for a large expression: nodes times narrowings


def bound_variables(nodes: list[Node], given: Box, cap: Callable[[Node, Range, Range], Range] | None = None) -> Box:
    """A range for every variable: `given`, or its own, or the least fixed point of what it summarises.

    `cap(node, total, term)` may shrink the range of a sum.
    """
    summaries = [node for node in nodes if node.op in _SUMMARIES]
    table = {node: given.get(node, node.value) for node in nodes if node.op in LEAVES and node.op not in _SUMMARIES}
    table |= {node: (0, 0) for node in summaries if node.op != "some"}
    cones = {node: [cone([arg, *node.guards]) for arg in node.args] for node in summaries}

    def summarise(node: Node) -> Range | None:
        found = [_bound(x, order, node.guards, table) for x, order in zip(node.args, cones[node], strict=True)]
        reached = [bounds for bounds in found if bounds]
        if node.op == "some":
            return hull(end for bounds in reached for end in bounds) if reached else None
        if len(reached) < len(found):
            return 0, 0
        if node.op == "count":
            return 0, max(reached[0][1], 0)
        total = loosened(*hull([0, reached[0][0] * reached[1][1], reached[0][1] * reached[1][1]]))
        return loosened(*cap(node, total, reached[0])) if cap else total

    changes: Counter[Node] = Counter()
    settled = False
    while not settled:
        settled = True
        for node in summaries:
            new, old = summarise(node), table.get(node)
            if new and (old is None or new[0] < old[0] or new[1] > old[1]):
                changes[node] += 1
                if old and changes[node] > 5:  # it keeps growing
                    far = HUGE if changes[node] > 10 else 2**30  # a mask or a remainder may yet stop it within 32 bits
                    new = hull([*new, -far if new[0] < old[0] else old[0], far if new[1] > old[1] else old[1]])
                table[node], settled = hull(new + (old or new)), False
    table |= {node: ANY for node in summaries if node not in table}  # in code that never runs
    if max(changes.values(), default=0) > 5:  # a loop's own test may bound what was let grow
        for node in summaries * 3:
            table[node] = summarise(node) or table[node]
    return table


def _bound(node: Node, order: list[Node], guards: tuple[Node, ...], table: Box) -> Range | None:
    """The range of a node where the guards hold, or None while nothing is known to reach it."""
    if any(part.op in LEAVES and part not in table for part in cone([node])):
        return None
    box = _start(order, dict.fromkeys(guards, TRUE), table)
    return box[node] if box else None


def _start(order: list[Node], constraints: Box, table: Mapping[Node, Range]) -> Box | None:
    box = dict(constraints)
    for node in order:
        if node.op in LEAVES:
            (a, b), (c, d) = table.get(node, node.value), constraints.get(node, ANY)
            box[node] = max(a, c), min(b, d)
            if box[node][0] > box[node][1]:
                return None
    return narrow(order, box)


def search(goal: Node, constraints: Box, table: Box, root: Node, accept: Callable[[Box], bool] | None) -> Box | bool:
    """Looks for values of the variables that meet the constraints, one of which is on `goal`.

    Returns a point that `accept` takes, with the variables under `root` set too; False when no point can meet the
    constraints; True when one may, but none was found and accepted.
    """
    order = cone([*constraints, root])
    first = _start(order, constraints, table)
    if first is None:
        return False
    variables = [node for node in order if node.op in LEAVES]
    chance = random.Random(0)
    for dive in range(min(_DIVES, 1 + _EFFORT // (len(order) * len(variables) + 1)) if accept else 0):
        point = _dive(order, first, variables, chance if dive else None)
        if point and accept and accept(point):
            return point
    groups = [[node for node in cone(roots) if node.op in LEAVES] for roots in ([goal], constraints, variables)]
    boxes, possible = [first], False
    for _ in range(min(_SPLITS, _EFFORT // len(order))):
        if not boxes:
            break
        box = boxes.pop()
        free = next(filter(None, ([x for x in group if box[x][0] < box[x][1]] for group in groups)), None)
        if free:
            node = max(free, key=lambda x: box[x][1] - box[x][0])
            low, high = box[node]
            middle = (max(low, -LARGEST) + min(high, LARGEST)) // 2
            halves = loosened(low, middle), loosened(middle + 1, high)
            boxes += filter(None, (narrow(order, box | {node: half}) for half in halves))
        elif accept is None:
            return True
        elif accept(box):
            return box
        else:
            possible = True
    return possible or bool(boxes)


def _dive(order: list[Node], box: Box, variables: list[Node], chance: random.Random | None) -> Box | None:
    """Fixes one variable after another, without going back: each at its greatest value, or else by chance."""
    if chance:
        variables = chance.sample(variables, len(variables))
    else:
        variables = sorted(variables, key=lambda node: (node.op != "index", box[node][0] - box[node][1]))
    for node in variables:
        low, high = box[node]
        if low < high:
            choices = [high, low, min(max(low, 0), high), (low + high) // 2]
            if chance:
                choices = chance.sample([*choices, chance.randint(low, high)], 5)
            fixed = next(filter(None, (narrow(order, box | {node: (x, x)}) for x in choices)), None)
            if fixed is None:
                return None
            box = fixed
    return box
