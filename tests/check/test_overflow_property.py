"""Generated kernels, judged by the analysis and by running every program, lane and iteration in plain Python."""

import itertools
import operator
import os
import random
import runpy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

PROGRAMS, LANES = 5, 4
BATCHES = int(os.environ.get("ANYMOE_TEST_BATCHES", "3"))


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


class Churner(Generator):
    """Hashes: rounds of products that take a value far past 2^128, and then something that makes it small again."""

    def round(self, depth):
        large, small = self.pick([1103515245, 2**31 - 1, 2**30, -1640531535, self.size()]), self.random.randint(2, 9)
        product = self.pick([f"x * {large} + {self.size()}", f"x * {large} - lane", f"(x + pid) * {large}"])
        forms = [[f"x = {product}"] * self.pick([1, 2, 5, 6, 20])] * 4
        forms += [["x = x * x + 1"] * self.pick([1, 3])] * (depth > 0)
        forms += [[f"x = {self.shrunk('x')}"], [f"x = {self.shrunk(f'({product})')}"], [f"x = x % {small} * {small}"]]
        forms += [[f"x = tl.where({self.pick(['x', 'lane', self.shrunk('x')])} < {small}, {product}, x)"]]
        if depth:
            inner = [f"    {line}" for line in self.round(0)]
            forms += [[f"for i in range(0, {self.pick([1, 5, 'pid'])}, 1):", *inner], [f"if pid < {small}:", *inner]]
        return self.pick(forms)

    def shrunk(self, x):
        by = self.pick([1000, 1024, 7, self.size()])
        forms = [f"{x} % {by}"] * 4 + [f"{x} & {by}", f"{x} // {by} % {by}", f"({x} >> 9) % {by}", f"({x} - x) % {by}"]
        return f"({self.pick([*forms, f'tl.minimum({x}, {by})', f'tl.where({x} == {x} + 1, x * 0 + lane, pid)'])})"

    def kernel(self):
        start = self.pick(["pid + lane * 0", "pid + lane + 1", "lane - pid - 9", "lane * 0 + b"])
        body = ["pid = tl.program_id(0)", f"lane = tl.arange(0, {LANES})"]
        body += [f"x = ({start}).to(tl.int{self.pick([32, 32, 64])})"]
        body += [line for _ in range(self.pick([1, 1, 2, 3])) for line in self.round(1)]
        offset, mask = self.pick([(self.shrunk("x"), "lane >= 0")] * 2 + [("lane", f"{self.shrunk('x')} < 500")])
        body += [f"tl.store(out + lane * 0 + {offset}, 0, ({mask}) & (lane >= 0))"]
        return "def kernel(out, a, b):\n" + "".join(f"    {line}\n" for line in body), (2, self.pick([2, 3, 7]))


@pytest.mark.parametrize("batch", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(1, BATCHES))])
@pytest.mark.parametrize(
    ("generator", "count", "safe", "overflowing"),
    [(Generator, 100, 1 / 2, 1 / 20), (Churner, 40, 1 / 10, 1 / 10)],
    ids=["indices", "hashes"],
)
def test_verdicts_agree_with_brute_force(generator, count, safe, overflowing, batch, problems, tmp_path):
    tally = Counter()
    for seed in range(batch * count, (batch + 1) * count):
        source, arguments = generator(seed).kernel()
        file = tmp_path / f"kernel_{seed}.py"
        file.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{source}")
        kernel = runpy.run_path(str(file))["kernel"]
        found = problems(kernel, (PROGRAMS,), torch.empty(2**50, dtype=torch.int8, device="meta"), *arguments)
        verdict = "overflow" if any(x.value is not None for x in found) else "unknown" if found else "safe"
        truth = "overflow" if overflows(source, arguments) else "safe"
        assert verdict in (truth, "unknown"), f"seed {seed}, arguments {arguments}\n{source}\n{found}"
        tally[verdict] += 1
    print(tally)
    assert tally["safe"] > safe * count, tally  # or "unknown" everywhere would pass
    assert tally["overflow"] > overflowing * count, tally
