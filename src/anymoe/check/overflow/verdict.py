"""Safe, overflow or unknown.

*Safe* is a proof by intervals. *Overflow* is a program id, lane and iteration at which the GPU's value differs from
the true one. Anything else is *unknown*. Memory's contents are not known, so two things are assumed of them:

1. The kernel means to stay inside its tensors, and a loaded index may select any part of one. So a term of an address
   is safe if the tensor is within its reach, and overflows if nothing else in the address can reach the rest.
2. Elsewhere, a loaded integer is no greater than the tensor that it indexes allows. If it indexes none it is a count,
   as is a sum of counts: at most 2^22, or the longest axis of the launch's tensors if that is more.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

from anymoe.check.overflow.graph import (
    HUGE,
    LARGEST,
    LEAVES,
    Buffer,
    Node,
    Place,
    Range,
    Site,
    cone,
    conjuncts,
    dependents,
)
from anymoe.check.overflow.ir import UnsupportedError, parse
from anymoe.check.overflow.lift import Argument, lift
from anymoe.check.overflow.problems import Problem, describe_doubt, describe_overflow, unfit
from anymoe.check.overflow.ranges import FALSE, TRUE, Box, evaluate, forward
from anymoe.check.overflow.search import bound_variables, search

_COUNT = 1 << 22
_MOST_PROBLEMS = 4  # of one site. It is not safe by then, and each further search would cost as much again
_DESCRIPTOR = Buffer("", 1, (), 1 << 31, 1 << 31)  # a descriptor's shape is 32-bit, so its coordinates reach it all

Guards = frozenset[tuple[Node, Range]]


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
        if high > most:
            yield most + 1, HUGE
        if low < least:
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
            left = _MOST_PROBLEMS
            for read, known in self.reads(site.root, guards):
                if not left:
                    break
                if doubts[read] == 3 or (read in found and found[read].value is not None):
                    continue
                if problem := self.judge(site, read, dict(known)):
                    found[read] = problem
                    doubts[read] += 1
                    left -= 1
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
            try:
                true, wrapped = (evaluate([site.root, *guards], point, wrap=wrap) for wrap in (False, True))
            except OverflowError:
                return False
            if not all(low <= true[node] <= high for node, (low, high) in (inside | guards).items()):
                return False  # ranges are not exact past LARGEST, even at a point
            past = inside and buffer and true[site.root] >= buffer.span
            return true[site.root] != wrapped[site.root] and not past and unfit(read, true[operand])

        doubt = None
        for bounds in wanted:
            accept = differs if provable and (read.op == "read" or bounds[0] > 0) else None
            found = search(operand, inside | guards | {operand: bounds}, table, site.root, accept)
            if isinstance(found, dict):
                return describe_overflow(site, read, found, buffer, self.data)
            if found:
                doubt = describe_doubt(site, read, self.ranges, self.data)
        return doubt

    def terms(self, root: Node, stop: Node | None = None) -> dict[Node, Fraction]:
        """The nodes that `root` is a weighted sum of, at every depth, each with its least weight."""
        found: dict[Node, Fraction] = {}
        stack = [(root, Fraction(1))]
        while stack:
            node, scale = stack.pop()
            if not scale or (node in found and not 1 / LARGEST < abs(scale) < abs(found[node])):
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


def _buffer(terms: dict[Node, Fraction]) -> Buffer | None:
    buffers = [node.value for node in terms if node.op == "pointer"]
    return buffers[0] if len(buffers) == 1 else None


def _longest_axis(buffer: Buffer) -> int:
    strides = sorted({*buffer.strides, buffer.span} - {0})
    return max((-(-outer // inner) for inner, outer in pairwise(strides)), default=1)
