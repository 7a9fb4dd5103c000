"""Reads the text that Triton's front end emits.

Triton 3.6's bindings hide integer attributes, hence the text. It is read before any pass has run, because constant
folding hides a product that has already wrapped, and merging equal operations loses their source lines.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

_NAME = r"%[\w.$-]+"
_USE = re.compile(_NAME + r"(?:#\d+)?")
_SYMBOL = re.compile(r'@("(?:[^"\\]|\\.)*"|[\w.$]+)')
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_PARAMETER = re.compile(rf"({_NAME}): (\S+)")
_PARTITION = re.compile(r"default \{|partition\d+\(")
_LOCATION = re.compile(r"loc\((#loc\d*)\)$")


class UnsupportedError(Exception):
    """The kernel has a form that the analysis does not follow."""


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...] = ()
    bits: int = 0  # of an integer; 0 for anything else
    pointee: str | None = None

    @staticmethod
    def parse(text: str) -> "Type":
        shape: tuple[int, ...] = ()
        if tensor := re.match(r"tensor<((?:\d+x)*)(.*)", text):
            shape, text = tuple(int(size) for size in tensor[1].split("x")[:-1]), tensor[2]
        if pointer := re.match(r"!tt\.ptr<(.*)", text):
            return Type(shape, pointee=pointer[1])
        integer = re.match(r"i(\d+)\b", text)
        return Type(shape, int(integer[1]) if integer else 0)

    @property
    def itemsize(self) -> int:
        """Bytes in the element that a pointer points at."""
        width = re.match(r"[a-z]+(\d+)", self.pointee or "")
        return max(int(width[1]) // 8, 1) if width else 8


@dataclass
class Block:
    label: str = ""
    parameters: list[tuple[str, Type]] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    text: str  # all that follows the name, without the regions
    regions: list[list[Block]] = field(default_factory=list)

    @cached_property
    def operands(self) -> list[str]:
        return uses(self.text)

    @cached_property
    def symbol(self) -> str:
        return self.find(_SYMBOL.pattern)

    @cached_property
    def types(self) -> list[Type]:
        """The types after the arrow, or else those after the last colon."""
        text = self.text.rpartition(" loc(")[0].rpartition(" : ")[2]
        text = re.split(r" -> | to ", text)[-1].strip("()")
        parts: list[str] = []
        for piece in text.split(", "):  # a layout has commas of its own
            unfinished = parts and parts[-1].count("<") > parts[-1].count(">")
            parts.append(f"{parts.pop()}, {piece}" if unfinished else piece)
        return [Type.parse(part) for part in parts]

    @property
    def location(self) -> str:
        match = _LOCATION.search(self.text)
        return match[1] if match else ""

    def find(self, pattern: str) -> str:
        """The first group of a pattern that this kind of operation always matches."""
        if match := re.search(pattern, self.text):
            return match[1]
        raise UnsupportedError(f"cannot read `{self.name}{self.text}`")


@dataclass
class Module:
    functions: dict[str, list[Block]]  # the kernel comes first
    locations: dict[str, str]

    def operations(self) -> Iterator[Operation]:
        return walk(self.functions.values())

    def blocks(self) -> list[Block]:
        regions = [*self.functions.values(), *(region for op in self.operations() for region in op.regions)]
        return [block for region in regions for block in region]

    def source(self, location: str) -> tuple[str, int] | None:
        """The file and line behind an alias such as `#loc7`."""
        text = self.locations.get(location, "")
        if match := re.search(r'"((?:[^"\\]|\\.)*)":(\d+):', text):
            raw = re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes.fromhex(code[1].decode()), match[1].encode())
            return raw.decode(errors="replace").replace("\\\\", "\\"), int(match[2])
        inner = re.search(r"#loc\d*", text)
        return self.source(inner[0]) if inner else None


def walk(regions: Iterable[list[Block]]) -> Iterator[Operation]:
    """The operations at every depth, in the order of the text."""
    for op in (op for region in regions for block in region for op in block.operations):
        yield op
        yield from walk(op.regions)


def uses(text: str) -> list[str]:
    return _USE.findall(re.sub(r'"(?:[^"\\]|\\.)*"', "", text) if '"' in text else text)


def parse(text: str) -> Module:
    module = Module({}, {})
    stack = [Operation("", [], "", [[Block()]])]  # the operations whose regions are open
    for line in map(str.strip, text.splitlines()):
        if line.startswith("#"):
            alias, _, definition = line.partition(" = ")
            module.locations[alias] = definition
        elif line.startswith("^"):
            blocks = stack[-1].regions[-1]
            if not blocks[-1].operations and not blocks[-1].label:
                blocks.pop()
            blocks.append(Block(re.split(r"[(:]", line)[0], _parameters(line)))
        elif _PARTITION.match(line):  # a region of the `warp_specialize` before it, which is on a line of its own
            stack.append(stack[-1].regions[-1][-1].operations[-1])
            stack[-1].regions.append([Block("", _parameters(line))])
        elif line.startswith("}") and line.endswith("{"):
            stack[-1].regions.append([Block()])
        elif line.startswith("}"):
            stack.pop().text += line[1:]
        elif match := _OPERATION.fullmatch(line):
            operation = Operation(match[2], _results(match[1] or ""), match[3])
            stack[-1].regions[-1][-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append([Block()])
                stack.append(operation)
            if operation.name == "tt.func" and operation.regions:
                operation.regions[0][0].parameters = _parameters(_SYMBOL.sub("", line))
                module.functions[operation.symbol] = operation.regions[0]
    return module


def _parameters(line: str) -> list[tuple[str, Type]]:
    return [(name, Type.parse(kind)) for name, kind in _PARAMETER.findall(line)]


def _results(text: str) -> list[str]:
    names = []
    for name, count in re.findall(rf"({_NAME})(?::(\d+))?", text):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
