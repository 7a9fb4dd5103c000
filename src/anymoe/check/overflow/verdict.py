"""Safe, overflow or unknown.

*Safe* is a proof by intervals. *Overflow* is a program id, lane and iteration at which the GPU's value differs from
the true one. Anything else is *unknown*. Memory's contents are not known, so two things are assumed of them:

1. The kernel means to stay inside its tensors, and a loaded index may select any part of one. So a term of an address
   is safe if the tensor is within its reach, and overflows if nothing else in the address can reach the rest.
2. Elsewhere, a loaded integer is no greater than the tensor that it indexes allows. If it indexes none it is a count,
   as is a sum of counts: at most 2^22, or the longest axis of the launch's tensors if that is more.
"""

import linecache
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

from anymoe.check.overflow.graph import HUGE, LEAVES, Buffer, Node, Place, Range, Site, cone, conjuncts, dependents
from anymoe.check.overflow.ir import UnsupportedError, parse
from anymoe.check.overflow.lift import Argument, lift
from anymoe.check.overflow.ranges import FALSE, TRUE, Box, evaluate, forward
from anymoe.check.overflow.search import bound_variables, search

_COUNT = 1 << 22
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_DESCRIPTOR = Buffer("", 1, (), 1 << 31, 1 << 31)  # a descriptor's shape is 32-bit, so its coordinates reach it all

Guards = frozenset[tuple[Node, Range]]


@dataclass(frozen=True)
class Problem:
    """An overflow, or with no `value` a place where one could not be ruled out."""

    message: str
    place: Place | None = None  # where to widen
    value: int | None = None


def analyse(ir: str, arguments: Sequence[Argument], grid: Sequence[int]) -> list[Problem]:
    """The problems of one launch, one a source line. With none it is safe."""
    if 0 in grid:
        return []
    try:
        sites = lift(parse(ir), arguments, grid)
        problems = _Analysis(sites, [x for x in arguments if isinstance(x, Buffer)]).problems()
    except (UnsupportedError, RecursionError) as error:
        return [Problem(f"The analysis cannot follow this kernel: {error}.")]
    by_place: dict[Place | None, Problem] = {}
    for problem in sorted(problems, key=lambda problem: -abs(problem.value or 0)):
        by_place.setdefault(problem.place, problem)
    return list(by_place.values())


class _Analysis:
    def __init__(self, sites: list[Site], buffers: list[Buffer]) -> None:
        self.sites, self.buffers = sites, buffers
        self.nodes = cone([node for site in sites for node in (site.root, *site.guards)], whole=True)
        self.data = dependents((node for node in self.nodes if node.op in ("loaded", "computed")), self.nodes)
        self.certain = bound_variables(self.nodes, {})
        self.ranges = dict(self.certain)  # with no guard and no assumption
        for node in cone(self.nodes):
            if node.op not in LEAVES:
                self.ranges[node] = forward(node, [self.ranges[arg] for arg in node.args])
        self.suspects = {node for node in self.nodes if node.op in ("read", "unsigned") and any(self.outside(node))}
        self.tainted = dependents(self.suspects, self.nodes)

    def outside(self, read: Node) -> Iterator[Range]:
        """The values past its limits that a read's operand might take."""
        (low, high), (least, most) = self.ranges[read.args[0]], read.value
        if high > most and most < HUGE:
            yield most + 1, HUGE
        if low < least and least > -HUGE:
            yield -HUGE, least - 1

    @cached_property
    def assumed(self) -> Box:
        """The variables' ranges under the second assumption."""
        count = max([_COUNT, *(_longest_axis(buffer) for buffer in self.buffers)])
        indices: dict[Node, int] = {}
        for site in self.sites:
            terms = self.terms(site.root) if site.kind == "address" else {}
            if buffer := _buffer(terms):
                for node, scale in terms.items():
                    indices[node] = min(indices.get(node, HUGE), int(buffer.room / abs(scale)) + 1)
        loaded = {node: indices.get(node, count) for node in self.nodes if node.op == "loaded"}
        without = bound_variables(self.nodes, dict.fromkeys(loaded, (0, 0)))

        def cap(node: Node, total: Range, term: Range) -> Range:
            if term == self.ranges[node.args[0]] or node.args[0] not in self.data:
                return total
            most = max(count, -term[0], term[1])
            return max(total[0], without[node][0] - most), min(total[1], without[node][1] + most)

        given = {node: (max(-most, node.value[0]), min(most, node.value[1])) for node, most in loaded.items()}
        return bound_variables(self.nodes, given, cap)

    def problems(self) -> list[Problem]:
        found: dict[Node, Problem] = {}
        doubts = Counter[Node]()
        for site in self.sites:
            guards = frozenset((part, TRUE) for guard in site.guards for part in conjuncts(guard))
            for read, known in self.reads(site.root, guards):
                if doubts[read] == 3 or (read in found and found[read].value is not None):
                    continue
                if problem := self.judge(site, read, dict(known)):
                    found[read] = problem
                    doubts[read] += 1
        return list(found.values())

    def reads(self, root: Node, base: Guards) -> Iterator[tuple[Node, Guards]]:
        """The suspect reads under `root`, each with what is known whenever its result is used."""
        seen, visits = set(), Counter[Node]()
        stack = [(root, base, base)]
        while stack:
            node, guards, base = stack.pop()
            guards = guards if visits[node] < 4 else base  # nested choices would multiply the paths
            if node not in self.tainted or (node, guards) in seen:
                continue
            seen.add((node, guards))
            visits[node] += 1
            if node in self.suspects:
                yield node, guards
            if node.op in LEAVES:  # its args belong to other lanes and iterations, of which the guards say nothing
                own = frozenset((part, TRUE) for guard in node.guards for part in conjuncts(guard))
                stack += [(arg, own, own) for arg in node.args]
            elif node.op == "select":
                condition, yes, no = node.args
                stack += [(condition, guards, base), (yes, guards | {(condition, TRUE)}, base)]
                stack += [(no, guards | {(condition, FALSE)}, base)]
            elif node.op == "and" and node.bits == 1:  # a part matters only where the sound ones hold
                for part in sorted(conjuncts(node), key=lambda part: part in self.tainted):
                    stack.append((part, guards, base))
                    guards |= {(part, TRUE)}
            else:
                stack += [(arg, guards, base) for arg in node.args]

    def judge(self, site: Site, read: Node, guards: Box) -> Problem | None:
        operand = read.args[0]
        terms = self.terms(site.root) if site.kind in ("address", "coordinate") else {}
        buffer = _DESCRIPTOR if site.kind == "coordinate" else _buffer(terms)
        needed = cone([site.root, *guards])
        table, wanted = self.certain, list(self.outside(read))
        provable = read in needed and all(
            x.op in ("index", "count") or x in self.data for x in needed if x.op in LEAVES
        )
        inside = {}  # that the true address lies in the tensor
        if site.kind == "address" and buffer and self.data.intersection(needed):
            inside = {site.root: (0, buffer.room - 1)}
        if operand in self.data:
            if buffer and read in terms and not self.may_cancel(site.root, terms):
                extent, alone = self.extent(site.root, read, buffer)
                if min(extent, buffer.room) <= abs(terms[read]) * (read.value[1] + 1):
                    return None
                wanted = [bounds for bounds in wanted if bounds[0] > 0]
                provable = provable and alone and bool(inside)
            else:
                table, provable = self.assumed, False
        elif not inside:  # a guard such as `program < loaded count` may be all that keeps the operand small
            own = {node for node in cone([operand]) if node.op in LEAVES}
            provable = provable and not any(x in self.data and own.intersection(cone([x])) for x in guards)

        def differs(point: Box) -> bool:
            true, wrapped = (evaluate(site.root, point, wrap=wrap)[site.root] for wrap in (False, True))
            return true != wrapped and not (inside and buffer and true >= buffer.span)

        doubt = None
        for bounds in wanted:
            accept = differs if provable and (read.op == "read" or bounds[0] > 0) else None
            found = search(operand, inside | guards | {operand: bounds}, table, site.root, accept)
            if isinstance(found, dict):
                return self.describe(site, read, found, buffer)
            if found:
                doubt = self.doubt(site, read)
        return doubt

    def terms(self, root: Node, stop: Node | None = None) -> dict[Node, Fraction]:
        """The nodes that `root` is a weighted sum of, at every depth, each with its least weight."""
        found: dict[Node, Fraction] = {}
        stack = [(root, Fraction(1))]
        while stack:
            node, scale = stack.pop()
            if not scale or (node in found and not 1 / HUGE < abs(scale) < abs(found[node])):
                continue
            found[node] = scale
            if node is not stop:
                stack += [(arg, scale * weight) for arg, weight in self.summands(node)]
        return found

    def summands(self, node: Node) -> list[tuple[Node, Fraction | int]]:
        if node.op in ("add", "same", "read", "unsigned", "some"):
            return [(arg, 1) for arg in node.args]
        if node.op in ("select", "total"):
            return [(arg, 1) for arg in (node.args[1:] if node.op == "select" else node.args[:1])]
        if node.op == "sub":
            return [(node.args[0], 1), (node.args[1], -1)]
        if node.op in ("mul", "div"):
            for term, factor in [node.args, node.args[::-1]][: 2 if node.op == "mul" else 1]:
                low, high = self.ranges[factor]
                if low == high != 0:
                    return [(term, low if node.op == "mul" else Fraction(1, low))]
        return []

    def may_cancel(self, root: Node, terms: dict[Node, Fraction]) -> bool:
        """Whether data is subtracted in 64 bits, so that one term may exceed the whole address."""
        wide = [root]
        for node in wide:
            if terms.get(node, 0) < 0 and node in self.data:
                return True
            if node.op not in ("read", "unsigned"):
                wide += [arg for arg, _ in self.summands(node) if arg not in wide]
        return False

    def extent(self, root: Node, read: Node, buffer: Buffer) -> tuple[int, bool]:
        """The bytes that a term has to cover, and whether the other terms are too small to do that for it."""
        terms = self.terms(root, stop=read)
        scale = abs(terms.pop(read))

        def moving(terms: dict[Node, Fraction]) -> dict[Node, Fraction]:
            ends = (x for x in terms if not self.summands(x) and self.ranges[x][0] < self.ranges[x][1])
            return {node: abs(terms[node]) for node in ends}

        others, step = moving(terms), scale * max(moving(self.terms(read)).values(), default=1)
        outer = [x for x in buffer.strides if x > step and x in others.values()]
        extent = min(outer, default=buffer.room)  # an axis that another term indexes is not this one's to cover
        reach = scale * (read.value[1] + 1)
        for node, weight in others.items():
            if weight < extent and not (node in self.data and weight == buffer.itemsize < step):  # not a column
                reach += weight * max(map(abs, self.ranges[node])) * (node in self.data or weight >= step)
        return extent, reach < min(extent, buffer.span)

    def describe(self, site: Site, read: Node, point: Box, buffer: Buffer | None) -> Problem:
        values = evaluate(read, point, wrap=False)

        def too_large(node: Node) -> bool:
            return node.op != "constant" and not read.value[0] <= values[node] <= read.value[1]

        culprit = node = read.args[0]  # the first operation on the way whose result does not fit
        while node.op not in LEAVES and node.bits <= read.bits:
            culprit = node if node.bits and not culprit.value == node.value == "carried" else culprit
            args = [node.args[2 - values[node.args[0]]]] if node.op == "select" else node.args
            if not (args := [arg for arg in args if too_large(arg) and arg.op not in ("read", "unsigned")]):
                break
            node = args[0]
        value, bits = values[culprit], read.bits
        if culprit.op == "same":
            what, advice = f"{value:,} is cast to {bits} bits", "Keep it in 64 bits."
        elif culprit.op in _SIGNS and culprit.value != "carried":
            left, right = (values[arg] for arg in culprit.args)
            what = f"{left:,} {_SIGNS[culprit.op]} {right:,} = {value:,} does not fit {bits} bits"
            advice = "Widen an operand before this operation, with `.to(tl.int64)`."
        else:
            what = f"A value reaches {value:,}, which does not fit {bits} bits"
            advice = "Make it `tl.int64` from the start" + (", before the loop." if culprit.value == "carried" else ".")
        place = culprit.place or read.place or site.place
        message = f"{what}, and feeds {_use(site, place, buffer)}."
        if buffer and culprit in self.data:
            message += f" The index comes from memory, and `{buffer.name}` spans {buffer.span // buffer.itemsize:,}"
            message += " elements."
        return Problem(f"{message} {advice}{_quote(place)}", place, value)

    def doubt(self, site: Site, read: Node) -> Problem:
        operand = read.args[0]
        place = operand.place or read.place or site.place
        low, high = self.ranges[operand]
        if operand in self.data:
            why = "depends on data"
        elif max(-low, high) < 2**63 - 1:
            why = f"lies between {low:,} and {high:,}"
        else:
            why = "has no known bound"
        message = f"A {read.bits}-bit value that {why} feeds {_use(site, place, None)}, and may overflow."
        return Problem(message + _quote(place), place)


def _buffer(terms: dict[Node, Fraction]) -> Buffer | None:
    buffers = [node.value for node in terms if node.op == "pointer"]
    return buffers[0] if len(buffers) == 1 else None


def _longest_axis(buffer: Buffer) -> int:
    strides = sorted({*buffer.strides, buffer.span} - {0})
    return max((-(-outer // inner) for inner, outer in pairwise(strides)), default=1)


def _use(site: Site, place: Place | None, buffer: Buffer | None) -> str:
    use = f"an address in `{buffer.name}`" if buffer and buffer.name else f"the {site.kind}"
    if site.place is None or site.place == place:
        return use
    return f"{use} at " + (
        f"line {site.place[1]}" if place and place[0] == site.place[0] else "{}:{}".format(*site.place)
    )


def _quote(place: Place | None) -> str:
    line = linecache.getline(*place).strip() if place else ""
    return f"\n    {line}" if line else ""
