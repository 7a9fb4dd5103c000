"""Puts an overflow, or a doubt, into words."""

import linecache
from dataclasses import dataclass

from anymoe.check.overflow.graph import LEAVES, Buffer, Node, Place, Site
from anymoe.check.overflow.ranges import Box, evaluate

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}


@dataclass(frozen=True)
class Problem:
    """An overflow, or with no `value` a place where one could not be ruled out."""

    message: str
    place: Place | None = None  # where to widen
    value: int | None = None


def unfit(read: Node, number: int) -> bool:
    return not read.value[0] <= number <= read.value[1]


def describe_overflow(site: Site, read: Node, point: Box, buffer: Buffer | None, data: set[Node]) -> Problem:
    values = evaluate([read], point, wrap=False)

    def too_large(node: Node) -> bool:
        return node.op != "constant" and unfit(read, values[node])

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
    advice = advice if bits < 64 else "No integer is wider, so take a remainder before this operation."
    place = culprit.place or read.place or site.place
    message = f"{what}, and feeds {_use(site, place, buffer)}."
    if buffer and culprit in data:
        message += f" The index comes from memory, and `{buffer.name}` spans {buffer.span // buffer.itemsize:,}"
        message += " elements."
    return Problem(f"{message} {advice}{_quote(place)}", place, value)


def describe_doubt(site: Site, read: Node, ranges: Box, data: set[Node]) -> Problem:
    operand = read.args[0]
    place = operand.place or read.place or site.place
    low, high = ranges[operand]
    if operand in data:
        why = "depends on data"
    elif max(-low, high) < 2**63 - 1:
        why = f"lies between {low:,} and {high:,}"
    else:
        why = "has no known bound"
    message = f"A {read.bits}-bit value that {why} feeds {_use(site, place, None)}, and may overflow."
    return Problem(message + _quote(place), place)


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
