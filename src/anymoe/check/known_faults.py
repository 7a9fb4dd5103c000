"""Faults of compilers, drivers and GPUs that a right kernel can meet. Each is found by its trace in a launch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import triton

from anymoe.check.compiled import Compiled
from anymoe.check.dots import operand_types
from anymoe.check.limits import Fault
from anymoe.check.overflow import Place
from anymoe.check.overflow.ir import Module, Operation, walk
from anymoe.check.recording import Launch
from anymoe.targets import Target, release

Places = Iterator[Place | None]  # None stands for the kernel as a whole

_LOOPS = ("scf.for", "scf.while")


@dataclass(frozen=True)
class KnownFault:
    name: str
    targets: tuple[str, ...]
    mended_in: tuple[int, int] | None  # the first Triton without it
    source: str
    find: Callable[[Compiled, Launch], Places]
    message: str


def known_faults(built: Compiled, launch: Launch, target: Target) -> Iterator[tuple[Fault, Place | None]]:
    version = release(triton.__version__)
    for fault in KNOWN_FAULTS:
        if target.name in fault.targets and (fault.mended_in is None or version < fault.mended_in):
            for place in fault.find(built, launch):
                yield Fault("warning", "known-fault", f"{fault.name}: {fault.message} See {fault.source}."), place


def _loops(module: Module) -> Iterator[Operation]:
    return (op for op in module.operations() if op.name in _LOOPS)


def _fp8_sums(built: Compiled, launch: Launch) -> Places:
    """FP8 dots that add to what a loop carries."""
    for loop in _loops(built.gpu_module):
        carried = set(re.findall(r"(%[\w.$-]+) = ", loop.text))
        carried |= {name for region in loop.regions for name, _ in region[0].parameters}
        for op in walk(loop.regions):
            if op.name == "tt.dot" and op.operands[2] in carried and operand_types(op)[0].startswith("f8"):
                yield built.gpu_module.source(op.location)
            if op.name in ("tt.dot", "ttg.convert_layout") and op.operands[-1] in carried:
                carried.update(op.results)


def _early_clocks(built: Compiled, launch: Launch) -> Places:
    for op in built.gpu_module.operations():
        if op.name == "tt.elementwise_inline_asm" and "s_memrealtime" in op.text and "lgkmcnt(0)" not in op.text:
            yield built.gpu_module.source(op.location)


def _small_descriptors(built: Compiled, launch: Launch) -> Places:
    if any(x.irregular is not None and x.irregular < 128 * 1024 for x in launch.parameters):
        yield None


def _chains_across_stages(built: Compiled, launch: Launch) -> Places:
    """Dots whose accumulators feed each other in a ring, of which the pipeliner has started one ahead of another."""
    module = built.gpu_module
    views = {op.results[0]: op.operands[0] for op in module.operations() if op.name == "ttg.memdesc_index"}

    def memory(op: Operation, operand: int) -> str:
        return views.get(op.operands[operand], op.operands[operand])

    for block in module.blocks():
        started: Counter[str] = Counter()  # by accumulator, before the loop
        for outer in block.operations:
            if outer.name.startswith("ttng.tc_gen5_mma"):
                started[memory(outer, 2)] += 1
            if outer.name not in _LOOPS:
                continue
            dots: dict[str, Operation] = {}
            sources = defaultdict[str, set[str]](set)  # of values and memories: the memories that they come from
            for op in list(walk(outer.regions)) * 2:  # twice, to close the ring
                if op.name.startswith("ttng.tc_gen5_mma"):
                    dots[memory(op, 2)] = op
                elif op.name == "ttng.tmem_load":
                    sources[op.results[0]] |= {memory(op, 0)} | sources[memory(op, 0)]
                elif op.name == "ttng.tmem_store":
                    sources[memory(op, 1)] |= sources[op.operands[0]]
                elif op.results and op.name.startswith(("arith.", "ttg.convert_layout")):
                    sources[op.results[0]].update(*(sources[name] for name in op.operands))
            for name, op in dots.items():
                if any(name in sources[other] and started[other] > started[name] for other in sources[name] & {*dots}):
                    yield module.source(op.location)
            started.clear()


def _pending_registers(built: Compiled, launch: Launch) -> Places:
    """Dots that may still be reading their left operand from registers when a loop comes round to fill them again.

    An operand that is computed from a wait for all dots, as attention's weights are, cannot be filled too soon.
    """
    for loop in _loops(built.gpu_module):
        pending: list[Operation] = []
        late: set[str] = set()
        for op in walk(loop.regions):
            if late.intersection(op.operands) or (op.name == "ttng.warp_group_dot_wait" and "pendings = 0" in op.text):
                late.update(op.results)
            if op.name == "ttng.warp_group_dot":
                pending = [*pending, op] if "isAsync = true" in op.text else []
            elif op.name == "ttng.warp_group_dot_wait":
                pending = pending[::-1][: int(op.find(r"pendings = (\d+)"))][::-1]
        for op in pending:
            if op.text.partition("} : ")[2].startswith("tensor<") and op.operands[0] not in late:
                yield built.gpu_module.source(op.location)


def _masked_direct_loads(built: Compiled, launch: Launch) -> Places:
    """Copies into shared memory by 64-bit addresses, under a mask that may differ between lanes."""
    operations = list(built.gpu_module.operations())
    uniform = {op.results[0] for op in operations if op.name == "tt.splat"}
    for op in operations if "global_load_lds" in built.assembly else ():
        mask = re.search(r" mask (%[\w.$#-]+)", op.text)
        if op.name == "ttg.async_copy_global_to_local" and mask and mask[1] not in uniform:
            yield built.gpu_module.source(op.location)


KNOWN_FAULTS = (
    KnownFault(
        "short-fp8-sum",
        ("sm_89",),
        None,
        "arxiv.org/abs/2411.10958",
        _fp8_sums,
        "The accumulator of an FP8 dot is shorter than fp32, so a sum of thousands of like-signed terms can be off by "
        "several percent, and `max_num_imprecise_acc` does nothing here. Add each step's product to a second "
        "accumulator, as in `total += tl.dot(a, b) * scale`.",
    ),
    KnownFault(
        "early-clock",
        ("gfx90a", "gfx942", "gfx950"),
        None,
        "`memrealtime` in Triton's language/extra/hip/utils.py",
        _early_clocks,
        "The clock may be used before it has arrived: `memrealtime` waits on `vmcnt`, but the value returns under "
        "`lgkmcnt`. Use inline assembly in which `s_waitcnt lgkmcnt(0)` follows `s_memrealtime`.",
    ),
    KnownFault(
        "masked-direct-load",
        ("gfx950",),
        (3, 9),
        "github.com/facebookexperimental/triton/pull/2902",
        _masked_direct_loads,
        "A masked load goes straight into shared memory by 64-bit addresses, as from a tensor of 2 GiB or more, which "
        "this Triton's LLVM can get wrong. Set TRITON_HIP_USE_ASYNC_COPY=0, or use Triton 3.9.",
    ),
    KnownFault(
        "small-descriptor",
        ("sm_100", "sm_103", "sm_110", "sm_120", "sm_121"),
        None,
        "github.com/triton-lang/triton/issues/10442 and 11011",
        _small_descriptors,
        "Some drivers mis-encode a descriptor whose elements overlap or leave gaps when its memory is under 128 KB, "
        "and the kernel then faults now and then. Load so small a tensor through pointers.",
    ),
    KnownFault(
        "chained-dots",
        ("sm_100", "sm_103", "sm_110"),
        (3, 9),
        "github.com/triton-lang/triton/issues/10821",
        _chains_across_stages,
        "Dots that share an accumulator were put in different pipeline stages, which for some tiles runs them out of "
        "order and gives wrong sums. Give each dot its own accumulator, or use Triton 3.9.",
    ),
    KnownFault(
        "pending-registers",
        ("sm_90",),
        None,
        "github.com/triton-lang/triton/issues/9433",
        _pending_registers,
        "A dot whose left operand is in registers is still running when the next iteration may overwrite them, which "
        "can give wrong numbers. Make the computed operand the right one, use `num_stages=1`, or in Gluon wait for "
        "the dot within its iteration.",
    ),
)
