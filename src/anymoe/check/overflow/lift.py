"""Walks a kernel's control flow and collects its sites: every address, mask, branch and loop bound."""

import graphlib
import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from anymoe.check.overflow.graph import Buffer, Context, Graph, Lanes, Node, Place, Site, Value, cone
from anymoe.check.overflow.ir import Block, Module, Operation, Type, UnsupportedError, uses
from anymoe.check.overflow.loops import Loop
from anymoe.check.overflow.values import compute, unmodelled

Names = ChainMap[str, Value]
Path = tuple[tuple[Value, ...], list[Value]]  # the conditions of one way to a point, and the values that it brings
Argument = Buffer | int | None  # None for what is neither a tensor nor an integer

_MASK_OPERAND = {
    "tt.load": 1,
    "tt.store": 2,
    "tt.atomic_rmw": 2,
    "tt.atomic_cas": 3,
    "ttg.async_copy_global_to_local": 2,
}
_ENDS = {"scf.yield", "scf.condition", "ttg.warp_yield", "ttg.warp_return"}
_ENDS |= {"tt.return", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return"}
_SORTS = re.compile(r'"?triton\.language\.standard\.(?:sort|topk|bitonic_merge)__([a-z])')  # and the operand's type
_LIBRARY = re.compile(r"/triton/(language|tools)/")


def lift(module: Module, arguments: Sequence[Argument], grid: Sequence[int]) -> list[Site]:
    blocks = next(iter(module.functions.values()))
    if len(arguments) != len(blocks[0].parameters):
        raise UnsupportedError("its arguments do not match its parameters")
    walker = _Walker(module, grid)
    values = [walker.argument(x, kind) for x, (_, kind) in zip(arguments, blocks[0].parameters, strict=True)]
    walker.region(blocks, values, ChainMap(), Context())
    return walker.graph.finish()


class _Walker:
    def __init__(self, module: Module, grid: Sequence[int]) -> None:
        self.module, self.graph, self.grid = module, Graph(), dict(zip("xyz", grid, strict=True))
        self.programs = {axis: Node("index", value=(0, size - 1)) for axis, size in self.grid.items()}

    def argument(self, argument: Argument, kind: Type) -> Value:
        if isinstance(argument, Buffer):
            return _fixed(kind, Node("pointer", value=argument))
        if argument is not None and kind.bits:
            return _fixed(kind, self.graph.constant(argument))
        return unmodelled(self.graph, kind, [], Context(), None)

    def region(self, blocks: list[Block], args: list[Value], names: Names, context: Context) -> list[Value]:
        """Walks a region and returns what it yields. An early `return` is what gives one several blocks."""
        names = names.new_child()
        paths: dict[str, list[Path]] = {blocks[0].label: [((), args)]}
        exits: list[Path] = []
        for block in _in_order(blocks):
            if block.label not in paths:
                continue
            conditions, values = self.merge(paths[block.label])
            names.update(zip((name for name, _ in block.parameters), values, strict=False))
            here, yielded = context.given(*conditions), []
            for op in block.operations:
                if op.name in _ENDS:
                    yielded = [names[name] for name in op.operands]
                elif op.name.startswith("cf."):
                    ways = [()] if op.name == "cf.br" else self.branch(op, names[op.operands[0]], here)
                    for way, (label, passed) in zip(ways, _successors(op), strict=True):
                        paths.setdefault(label, []).append((conditions + way, [names[x] for x in uses(passed)]))
                    break
                else:
                    names.update(zip(op.results, self.operation(op, names, here), strict=True))
            else:
                exits.append((conditions, yielded))
        return self.merge(exits)[1]

    def merge(self, paths: list[Path]) -> Path:
        """The point where several paths meet."""
        if len(paths) == 1:
            return paths[0]
        graph = self.graph

        def taken(conditions: tuple[Value, ...]) -> Node:
            return reduce(lambda so_far, x: graph.make("and", so_far, x.at(), bits=1), conditions, graph.one)

        def choose(index: int) -> Value:
            def build(lanes: Lanes) -> Node:
                node = paths[-1][1][index].at(lanes)
                for conditions, values in paths[:-1]:
                    node = graph.make("select", taken(conditions), values[index].at(lanes), node)
                return node

            return Value(paths[0][1][index].type, build)

        def reached(_: Lanes) -> Node:
            return reduce(lambda a, b: graph.make("or", a, b, bits=1), (taken(path[0]) for path in paths))

        shared = tuple(x for x in paths[0][0] if all(x in path[0] for path in paths))
        return (*shared, Value(Type(bits=1), reached)), [choose(index) for index in range(len(paths[0][1]))]

    def place(self, op: Operation, context: Context) -> Place | None:
        """The line to show: for Triton's own helpers such as `cdiv`, that of the call."""
        place = self.module.source(op.location)
        return context.caller if place is None or (context.caller and _LIBRARY.search(place[0])) else place

    def operation(self, op: Operation, names: Names, context: Context) -> list[Value]:
        if op.name in ("scf.for", "scf.while"):
            return (self.for_loop if op.name == "scf.for" else self.while_loop)(op, names, context)
        args, place = [names[name] for name in op.operands], self.place(op, context)
        if op.name == "tt.call" and (sorting := _SORTS.match(op.symbol)):  # far too deep a network to follow
            return [self.pick(args[0], op.types[0], context, place, signed=sorting[1] == "i")]
        if op.name == "tt.call":
            return self.region(self.module.functions[op.symbol], args, ChainMap(), replace(context, caller=place))
        if op.name == "scf.if":
            ways = zip(self.branch(op, args[0], context), op.regions, strict=False)
            return self.merge([(way, self.region(blocks, [], names, context.given(*way))) for way, blocks in ways])[1]
        if op.name == "ttg.warp_specialize":  # the first region gives the results, and the others take the operands
            for blocks in op.regions[1:]:
                self.region(blocks, args, ChainMap(), context)
            return self.region(op.regions[0], [], names, context)
        if op.name in ("tt.reduce", "tt.scan"):
            return self.reduction(op, args, names, context)
        if op.name == "tt.get_program_id":
            return [_fixed(op.types[0], self.programs[op.find(r"([xyz]) ")])]
        if op.name == "tt.get_num_programs":
            return [_fixed(op.types[0], self.graph.constant(self.grid[op.find(r"([xyz]) ")]))]
        if op.regions and op.name != "tt.map_elementwise":
            raise UnsupportedError(f"it uses `{op.name}`")
        self.access(op, args, context, place)
        return compute(self.graph, op, args, context, place) if op.results else []

    def access(self, op: Operation, args: list[Value], context: Context, place: Place | None) -> None:
        """Records the sites of an operation that touches memory."""
        graph = self.graph

        def site(kind: str, value: Value, context: Context = context) -> None:
            lanes = graph.lanes(value.type.shape)
            graph.site(kind, lambda: graph.read(value.at(lanes), value.type.bits, place), context, place)

        if op.name in _MASK_OPERAND:
            for mask in args[_MASK_OPERAND[op.name] :][:1]:
                site("mask", mask)
                context = context.given(Value(Type(bits=1), lambda _, x=mask: x.at(graph.lanes(x.type.shape))))  # type: ignore[misc]
            site("address", args[0], context)
        elif op.name.startswith(("tt.descriptor_", "ttng.async_tma_copy_")):
            for index in range(len(uses(op.find(r"\[(.*?)\]")))):
                site("coordinate", args[1 + index])
        elif op.name in ("tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.advance"):
            if op.name == "tt.make_tensor_descriptor":
                site("address", args[0])
            for value in args[1:]:
                site("coordinate" if op.name == "tt.make_tensor_descriptor" else "block offset", value)
        elif op.name in ("tt.elementwise_inline_asm", "tt.extern_elementwise", "tt.ptr_to_int") or (
            not op.name.startswith(("tt.", "arith.", "ttg.convert_layout"))
        ):
            for pointer in (arg for arg in args if arg.type.pointee):  # nothing tells which of its lanes are used
                site("address", pointer, context.given(unmodelled(graph, Type(bits=1), [], context, place)))

    def branch(self, op: Operation, condition: Value, context: Context) -> list[tuple[Value, ...]]:
        self.graph.site("branch", condition.at, context, self.place(op, context))
        return [(condition,), (Value(condition.type, lambda _: self.graph.negate(condition.at())),)]

    def for_loop(self, op: Operation, names: Names, context: Context) -> list[Value]:
        graph, make, place = self.graph, self.graph.make, self.place(op, context)
        counter, *rest = op.operands
        bounds, signed = [names[name] for name in rest[:3]], " unsigned " not in op.text
        kind = bounds[0].type
        start, stop, step = (
            Value(kind, lambda _, x=x: graph.read(x.at(), kind.bits, place, signed=signed))  # type: ignore[misc]
            for x in bounds
        )
        loop = Loop(graph, context, [names[name] for name in rest[4::2]])
        loop.count_trips = lambda: loop.steps(make("sub", stop.at(), start.at()), step.at())
        index = Value(kind, lambda _: make("add", start.at(), make("mul", loop.iteration, step.at())))
        loop.body = loop.inside.given(Value(Type(bits=1), lambda _: make("lt", index.at(), stop.at(), bits=1)))

        def goes_on() -> Node:  # the step past the last iteration can wrap too
            following = make("add", index.at(), step.at(), value="carried", bits=kind.bits, place=place)
            return make("lt", graph.read(following, kind.bits, place, signed=signed), stop.at(), bits=1)

        graph.site("loop bound", lambda: loop.trips, context, place)
        graph.site("loop bound", goes_on, loop.body, place)
        inner = names.new_child({counter: index, **dict(zip(rest[3::2], loop.carried, strict=True))})
        loop.yields = self.region(op.regions[0], [], inner, loop.body)
        return loop.results

    def while_loop(self, op: Operation, names: Names, context: Context) -> list[Value]:
        loop = Loop(self.graph, context, [names[name] for name in op.operands[1::2]])
        inner = names.new_child(dict(zip(op.operands[::2], loop.carried, strict=True)))
        test = loop.inside.given(loop.when("le"))
        condition, *passed = self.region(op.regions[0], [], inner, test)
        if passed != loop.carried:
            raise UnsupportedError("the test of a `while` changes its variables")
        loop.count_trips = lambda: loop.trips_while(condition.at())
        self.graph.site("loop bound", condition.at, test, self.place(op, context))
        loop.body = loop.inside.given(loop.when("lt"), condition)
        loop.yields = self.region(op.regions[1], passed, names, loop.body)
        return loop.results

    def pick(self, tensor: Value, kind: Type, context: Context, place: Place | None, signed: bool = True) -> Value:
        """Elements of a tensor, chosen by comparing them."""
        graph = self.graph

        def elements() -> list[Node]:
            return [graph.read(tensor.at(graph.lanes(tensor.type.shape)), kind.bits, place, signed=signed)]

        return Value(kind, lambda _: graph.variable("some", context, elements))

    def reduction(self, op: Operation, args: list[Value], names: Names, context: Context) -> list[Value]:
        """A reduction or scan either adds, or picks one element (as `max` and `argmax` do), or is not modelled."""
        graph, place = self.graph, self.place(op, context)
        length = graph.constant(args[0].type.shape[int(op.find(r"axis = (\d+)"))])
        operands = [_fixed(Type(bits=arg.type.bits), Node("opaque")) for arg in args * 2]
        mark = len(graph.pending)
        combined = self.region(op.regions[0], operands, names, context)
        del graph.pending[mark:]

        def result(index: int, kind: Type) -> Value:
            def elements() -> Node:
                return args[index].at(graph.lanes(args[index].type.shape))

            def build(lanes: Lanes) -> Node:
                mark = len(graph.pending)
                node, pair = combined[index].at(), {x.at() for x in operands[index :: len(args)]}
                del graph.pending[mark:]
                if node.op == "add" and set(node.args) == pair:
                    total = graph.variable("total", context, lambda: [elements(), length])
                    total.bits, total.place = kind.bits, place
                    return total
                if not _picks(node, pair) or any(part.op == "unsigned" for part in cone([node])):
                    return unmodelled(graph, kind, args, context, place).at(lanes)
                keys = [arg for arg in args if arg is not args[index]]
                picked = self.pick(args[index], kind, context, place).at(lanes)
                if not keys:
                    return picked
                chooser = unmodelled(graph, Type(bits=1), keys, context, place)  # the choice depends on these
                return graph.make("select", chooser.at(), picked, picked)

            return Value(kind, build)

        return [result(index, kind) for index, kind in enumerate(op.types)]


def _fixed(kind: Type, node: Node) -> Value:
    return Value(kind, lambda _: node)


def _picks(node: Node, choices: set[Node]) -> bool:
    parts = node.args[1:] if node.op == "select" else node.args
    return node in choices or (node.op in ("select", "min", "max", "read") and all(_picks(x, choices) for x in parts))


def _successors(op: Operation) -> list[tuple[str, str]]:
    return re.findall(r"(\^\w+)(\([^)]*\))?", op.text) if op.name.startswith("cf.") else []


def _in_order(blocks: list[Block]) -> list[Block]:
    """Each block after those that branch to it."""
    if len(blocks) == 1:
        return blocks
    sorter = graphlib.TopologicalSorter[str]({block.label: [] for block in blocks})
    for block in blocks:
        for label, _ in _successors(block.operations[-1]):
            sorter.add(label, block.label)
    by_label = {block.label: block for block in blocks}
    return [by_label[label] for label in sorter.static_order()]
