"""What each operation without control flow computes, lane by lane."""

import math
import re
from collections.abc import Callable

from anymoe.check.overflow.graph import ANY, Context, Graph, Lanes, Node, Place, Value, limits
from anymoe.check.overflow.ir import Operation, Type

_WRAPPING = {"addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor"}
_READING = re.compile(r"(div|rem|min|max|shr)([su])i")
_UNCHANGED = {"arith.bitcast", "tt.bitcast", "tt.make_tensor_ptr", "tt.advance", "ttg.convert_layout"}
_FROM_MEMORY = {"tt.load", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_load", "tt.descriptor_gather"}
_CLOCKS = {"globaltimer": 63, "clock64": 62, "memrealtime": 59, "GET_REALTIME": 59}  # bits that last for decades

Build = Callable[[Lanes], Node]


def compute(graph: Graph, op: Operation, args: list[Value], context: Context, place: Place | None) -> list[Value]:
    """The results of an operation."""
    if op.name == "tt.split":
        halves = (graph.zero, graph.one)
        return [Value(op.types[0], _moved(args[0], lambda lanes, half=half: (*lanes, half))) for half in halves]  # type: ignore[misc]
    kinds = _result_types(op, args)
    if len(kinds) == 1 and (kinds[0].bits or kinds[0].pointee):
        build = (
            _rearrange(graph, op, args, kinds[0], context)
            or _from_memory(graph, op, args, kinds[0], context)
            or _arithmetic(graph, op, args, kinds[0], place)
        )
        if build:
            return [Value(kinds[0], build)]
    sources = [] if op.name in _FROM_MEMORY else args  # an address is a site of its own, under its mask
    return [unmodelled(graph, kind, sources, context, place) for kind in kinds]


def unmodelled(graph: Graph, kind: Type, args: list[Value], context: Context, place: Place | None) -> Value:
    """Any value of its type. Its integer operands count as read, and so do those that its floats were made from."""
    op = "opaque" if all(arg.type.bits or arg.type.pointee for arg in args) else "computed"

    def operands() -> list[Node]:
        return [graph.read(arg.at(graph.lanes(arg.type.shape)), arg.type.bits, place) for arg in args]

    return Value(kind, lambda _: graph.variable(op, context, operands, limits(kind.bits) if kind.bits else ANY))


def _result_types(op: Operation, args: list[Value]) -> list[Type]:
    if op.name in ("arith.cmpi", "arith.cmpf"):
        return [Type(args[0].type.shape, 1)]
    if op.name == "arith.constant" and op.text.split()[0] in ("true", "false"):
        return [Type(bits=1)]
    if op.name in ("tt.addptr", "tt.make_tensor_ptr", "tt.advance"):
        return [args[0].type]
    if op.name == "tt.load":
        pointee = Type.parse(op.types[0].pointee or "")  # a whole tensor, for a block pointer
        return [Type(op.types[0].shape or pointee.shape, pointee.bits, pointee.pointee)]
    return ([Type()] * len(op.results) + op.types)[-len(op.results) :]


def _moved(value: Value, move: Callable[[Lanes], Lanes]) -> Build:
    return lambda lanes: value.at(move(lanes))


def _rearrange(graph: Graph, op: Operation, args: list[Value], kind: Type, context: Context) -> Build | None:
    """Operations that only move elements between lanes."""
    source = args[0].type if args else kind
    if op.name == "tt.splat" or (op.name in _UNCHANGED and source.bits == kind.bits):
        return args[0].at
    if op.name == "tt.expand_dims":
        axis = int(op.find(r"axis = (\d+)"))
        return _moved(args[0], lambda lanes: lanes[:axis] + lanes[axis + 1 :])
    if op.name == "tt.broadcast":
        kept = [size > 1 for size in source.shape]
        return _moved(args[0], lambda lanes: tuple(x if kept[i] else graph.zero for i, x in enumerate(lanes)))
    if op.name == "tt.trans":
        order = [int(axis) for axis in op.find(r"array<i32: ([\d, ]+)>").split(",")]
        return _moved(args[0], lambda lanes: tuple(lanes[order.index(axis)] for axis in range(len(order))))
    if op.name == "tt.join":
        return lambda lanes: graph.make("select", lanes[-1], args[1].at(lanes[:-1]), args[0].at(lanes[:-1]))
    if op.name in ("tt.reshape", "tt.unsplat") and "allow_reorder" not in op.text:
        return _moved(args[0], lambda lanes: _reshape(graph, lanes, kind.shape, source.shape))
    if op.name in ("tt.reshape", "tt.cat", "tt.gather"):
        sources = args[:1] if op.name == "tt.gather" else args
        return lambda _: graph.variable("some", context, lambda: [x.at(graph.lanes(x.type.shape)) for x in sources])
    return None


def _reshape(graph: Graph, lanes: Lanes, shape: tuple[int, ...], source: tuple[int, ...]) -> Lanes:
    """The lanes of the source that hold the same element."""
    if [size for size in shape if size > 1] == [size for size in source if size > 1]:
        moving = (lane for lane, size in zip(lanes, shape, strict=True) if size > 1)
        return tuple(next(moving) if size > 1 else graph.zero for size in source)
    make, constant = graph.make, graph.constant
    flat = lanes[0]
    for lane, size in zip(lanes[1:], shape[1:], strict=True):
        flat = make("add", make("mul", flat, constant(size)), lane)
    return tuple(
        make("rem", make("div", flat, constant(math.prod(source[axis + 1 :]))), constant(size))
        for axis, size in enumerate(source)
    )


def _from_memory(graph: Graph, op: Operation, args: list[Value], kind: Type, context: Context) -> Build | None:
    if op.name == "tt.histogram":
        most = math.prod(args[0].type.shape)
        return lambda _: graph.variable("computed", context, bounds=(0, most))
    if op.name == "tt.elementwise_inline_asm" and kind.bits == 64 and not args:
        bits = next((bits for clock, bits in _CLOCKS.items() if clock in op.text), 0)
        if bits:
            return lambda _: graph.variable("opaque", context, bounds=(0, (1 << bits) - 1))
    if op.name not in _FROM_MEMORY:
        return None

    def build(lanes: Lanes) -> Node:
        loaded = graph.variable("loaded", context, bounds=limits(kind.bits or 64))
        if op.name == "tt.load" and len(args) == 3:
            return graph.make("select", args[1].at(lanes), loaded, args[2].at(lanes))
        return loaded

    return build


def _arithmetic(graph: Graph, op: Operation, args: list[Value], kind: Type, place: Place | None) -> Build | None:
    name = op.name.partition(".")[2]

    def make(what: str, *operands: Node) -> Node:
        return graph.make(what, *operands, bits=kind.bits, place=place)

    def read(index: int, lanes: Lanes, signed: bool = True) -> Node:
        return graph.read(args[index].at(lanes), args[index].type.bits, place, signed=signed)

    def compare(lanes: Lanes) -> Node:
        predicate = op.find(r"(\w+),")
        left, right = (read(index, lanes, predicate[0] != "u") for index in (0, 1))
        if predicate in ("eq", "ne"):
            return make("eq", left, right) if predicate == "eq" else graph.negate(make("eq", left, right))
        return make("l" + predicate[2], *((left, right) if predicate[1] == "l" else (right, left)))

    def widen_unsigned(lanes: Lanes) -> Node:
        node, bits = args[0].at(lanes), args[0].type.bits
        if bits > 1 and node.op in ("add", "sub", "mul"):  # a negative result would turn into a huge offset
            return graph.make("unsigned", node, value=(0, (1 << bits) - 1), bits=bits, place=place)
        return read(0, lanes, signed=False)

    if name == "constant" and (match := re.match(r" (?:dense<)?(-?\d+|true|false)\b", op.text)):
        number = int({"true": "1", "false": "0"}.get(match[1], match[1]))
        return lambda _: graph.constant(number)
    if name == "make_range":
        start = int(op.find(r"start = (-?\d+)"))
        return lambda lanes: make("add", lanes[0], graph.constant(start)) if start else lanes[0]
    if name in _WRAPPING:
        what = _WRAPPING[name]
        what = {"add": "xor", "sub": "xor", "mul": "and"}.get(what, what) if kind.bits == 1 else what
        return lambda lanes: make(what, args[0].at(lanes), args[1].at(lanes))
    if reading := _READING.fullmatch(name):
        return lambda lanes: make(reading[1], *(read(index, lanes, reading[2] == "s") for index in (0, 1)))
    if name == "addptr":
        itemsize = graph.constant(kind.itemsize)
        return lambda lanes: make("add", args[0].at(lanes), make("mul", read(1, lanes), itemsize))
    builds: dict[str, Build] = {
        "cmpi": compare,
        "extui": widen_unsigned,
        "extsi": lambda lanes: make("sub", graph.zero, read(0, lanes)) if args[0].type.bits == 1 else read(0, lanes),
        "trunci": lambda lanes: (
            make("and", args[0].at(lanes), graph.one) if kind.bits == 1 else make("same", args[0].at(lanes))
        ),
        "shli": lambda lanes: make("mul", args[0].at(lanes), graph.make("power", read(1, lanes))),
        "absi": lambda lanes: make("max", read(0, lanes), graph.make("sub", graph.zero, read(0, lanes))),
        "select": lambda lanes: graph.make("select", *(arg.at(lanes) for arg in args)),
        "int_to_ptr": lambda lanes: args[0].at(lanes),
    }
    return builds.get(name)
