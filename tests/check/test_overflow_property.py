"""Generated kernels, judged by the analysis and by running every program, lane and iteration in plain Python."""

import itertools
import operator
import random
import runpy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

PROGRAMS, LANES, KERNELS = 5, 4, 100


class Diverged(Exception):
    """The GPU's value is not the true one where it matters."""


class Number:
    """An integer twice over: its true value, and the one that a register of `bits` bits holds."""

    def __init__(self, true, held=None, bits=32):
        self.true, self.bits = true, bits
        self.held = ((true if held is None else held) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def to(self, bits):
        return Number(self.true, self.held, bits)

    def agreed(self):
        if self.true != self.held:
            raise Diverged
        return self.true

    def __bool__(self):
        return bool(self.agreed())


def number(x):
    return x if isinstance(x, Number) else Number(x)


def lifted(function):
    def apply(a, b):
        a, b = number(a), number(b)
        return Number(int(function(a.true, b.true)), int(function(a.held, b.held)), max(a.bits, b.bits))

    return apply


def divide(a, b):
    return abs(a) // b * (1 if a >= 0 else -1)


for name in ("add", "sub", "mul", "and", "or", "xor", "lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{name}__", lifted(getattr(operator, f"__{name}__")))
Number.__floordiv__, Number.__mod__ = lifted(divide), lifted(lambda a, b: a - divide(a, b) * b)


def where(condition, a, b):
    return Number((a if condition.true else b).true, (a if condition.held else b).held, max(a.bits, b.bits))


def store(offset, value, mask):
    if mask:
        offset.agreed()


def steps(start, stop, step):
    index = number(start)
    while index < stop:
        yield index
        index += step


def overflows(source, arguments):
    for program, lane in itertools.product(range(PROGRAMS), range(LANES)):
        tl = SimpleNamespace(int32=32, int64=64, where=where, store=store, minimum=lifted(min), maximum=lifted(max))
        tl.program_id, tl.arange = lambda _, x=program: Number(x), lambda *_, x=lane: Number(x)
        scope = {"tl": tl, "range": steps}
        exec(source, scope)
        try:
            scope["kernel"](Number(0, bits=64), *map(Number, arguments))
        except Diverged:
            return True
    return False


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def size(self):
        """Often such that a small multiple lands next to 2^31."""
        near = 2**31 // self.pick([1, 2, 3, 4, 7, 12, 16, 19, 20, 64]) + self.random.randint(-3, 3)
        return min(self.pick([near, near, self.random.randint(2, 9), 2 ** self.random.randint(1, 17)]), 2**31 - 1)

    def index(self, names, depth):
        if depth == 0:
            return self.pick(names)
        a, b = (self.index(names, self.random.randrange(depth)) for _ in range(2))
        size, small = self.size(), self.random.randint(1, 9)
        forms = [f"({a} + {b})", f"({a} * {size})", f"({a} * {small} + {b})"] * 3
        forms += [f"({a} - {b})", f"({a} * {b})", f"({a} + {size})", f"({a} // {size})", f"({a} % {size})"]
        forms += [f"({a} << {small})", f"({a} >> {small})", f"({a} & {size})", f"({a} | {b})", f"({a} ^ {b})"]
        forms += [f"tl.minimum({a}, {b})", f"tl.maximum({a}, {b})", f"tl.where({self.test(names, 0)}, {a}, {b})"]
        return self.pick([*forms, f"({a}.to(tl.int64) * {small} + {b}).to(tl.int32)"])

    def test(self, names, depth):
        left, right = (
            self.index(names, depth),
            self.pick([self.index(names, 0), self.size(), self.random.randrange(20)]),
        )
        simple = f"({left} {self.pick(['<', '<', '<', '<=', '>', '>=', '==', '!='])} {right})"
        return f"({simple} {self.pick('&&|')} {self.test(names, depth - 1)})" if depth and self.pick([0, 1]) else simple

    def block(self, scalars, depth):
        names = [*scalars, "lane", "x", "x"]
        offset = self.index(names, 2) + self.pick(["", "", f".to(tl.int64) * {self.size()}"])
        counter, stop = f"i{depth}", self.pick(["3", "5", "pid", "pid + 2"])
        lines = []
        for kind in self.random.choices(
            ["step", "set", "for", "while", "if"][: 5 if depth else 2], k=self.pick([1, 2])
        ):
            if kind in ("step", "set"):
                lines += [f"x {'+=' if kind == 'step' else '= lane +'} {self.index(self.pick([scalars, names]), 1)}"]
            elif kind == "for":
                bounds = self.pick([f"0, {stop}, 1", f"pid, {stop}, 2", f"0, a, a // 3 + {self.pick([1, 999])}"])
                lines += [f"for {counter} in range({bounds}):", *self.nested([*scalars, counter], depth)]
            elif kind == "while":
                lines += [f"w{depth} = pid * 0", f"while w{depth} {self.pick(['<', '<='])} {stop}:"]
                lines += [*self.nested([*scalars, f"w{depth}"], depth), f"    w{depth} += {self.pick([1, 2])}"]
            else:
                lines += [
                    f"if {self.test(scalars, 1)}:",
                    *self.nested(scalars, depth),
                    "else:",
                    *self.nested(scalars, 1),
                ]
        access = f"tl.store(out + lane * 0 + {offset}, 0, {self.test(names, 1)} & (lane >= 0))"
        return lines + [access] * (depth == 2 or self.pick([0, 0, 1]))

    def nested(self, scalars, depth):
        return [f"    {line}" for line in self.block(scalars, depth - 1)]

    def kernel(self):
        start = ["pid = tl.program_id(0)", f"lane = tl.arange(0, {LANES})", f"x = pid * {LANES} + lane"]
        body = start + self.block(["pid", "pid", "a", "b"], 2)
        return "def kernel(out, a, b):\n" + "".join(f"    {line}\n" for line in body), (
            self.size(),
            self.pick([2, 3, 7]),
        )


@pytest.mark.parametrize("batch", [0, *(pytest.param(batch, marks=pytest.mark.exhaustive) for batch in (1, 2))])
def test_verdicts_agree_with_brute_force(batch, problems, tmp_path):
    tally = Counter()
    for seed in range(batch * KERNELS, (batch + 1) * KERNELS):
        source, arguments = Generator(seed).kernel()
        file = tmp_path / f"kernel_{seed}.py"
        file.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{source}")
        kernel = runpy.run_path(str(file))["kernel"]
        found = problems(kernel, (PROGRAMS,), torch.empty(2**50, dtype=torch.int8, device="meta"), *arguments)
        verdict = "overflow" if any(x.value is not None for x in found) else "unknown" if found else "safe"
        truth = "overflow" if overflows(source, arguments) else "safe"
        assert verdict in (truth, "unknown"), f"seed {seed}, arguments {arguments}\n{source}\n{found}"
        tally[verdict] += 1
    assert tally["safe"] > KERNELS / 2, tally  # or "unknown" everywhere would pass
    assert tally["overflow"] > KERNELS / 20, tally
