"""Words that one GPU writes and another reads, and a clock.

They are stored and loaded, never changed by an atomic: GPUs that reach each other over PCIe have none for that.
"""

import time

import triton
import triton.language as tl
from triton.language.target_info import current_target, is_hip

if triton.knobs.runtime.interpret:  # which runs no assembly, and would spin on a core that another rank needs

    def nanoseconds():
        return time.time_ns()

    def pause(start):
        time.sleep(min(0.005 + (time.time_ns() - start.handle.data.item()) / 1e9, 0.1))

    def fence(own, value):
        tl.store(own, value)

    def post(words, value, live):
        tl.store(words, value, live)

    def read(words, live):
        return tl.load(words, live, other=0)

else:

    @triton.constexpr_function
    def _is_amd(family: str) -> bool:
        return is_hip() and current_target().arch.startswith(family)

    @triton.jit
    def nanoseconds():
        """AMD's clock ticks at 100 MHz, or on gfx90a at 25. On CDNA, Triton's own read waits on the wrong counter."""
        if _is_amd("gfx9"):
            ticks = tl.inline_asm_elementwise("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, False, 1)
            now = (ticks & (2**56 - 1)) * (40 if _is_amd("gfx90a") else 10)
        elif is_hip():
            now = tl.extra.hip.memrealtime() * 10
        else:
            now = tl.extra.cuda.globaltimer()
        return now

    @triton.jit
    def pause(start):
        pass

    @triton.jit
    def fence(own, value):
        """Stores to a word of this GPU's. It makes a release of a later `post`, and an acquire of an earlier `read`.

        On AMD those are a store or a load beside a flush of the caches, which an atomic on local memory brings along.
        On CDNA, Triton 3.6 would not wait for the write-back (llvm-project#178316).
        """
        tl.debug_barrier()  # one thread answers for the stores of all
        if is_hip():
            tl.atomic_xchg(own, value, sem="acq_rel", scope="sys")
            if _is_amd("gfx90a") or _is_amd("gfx94") or _is_amd("gfx95"):
                ASM: tl.constexpr = "buffer_wbl2" if _is_amd("gfx90a") else "buffer_wbl2 sc0 sc1"
                tl.inline_asm_elementwise(ASM + "\ns_waitcnt vmcnt(0)\ns_mov_b32 $0, 0", "=s", [], tl.int32, False, 1)
            tl.debug_barrier()
        else:
            tl.store(own, value)

    @triton.jit
    def post(words, value, live):
        if is_hip():
            tl.store(words, value, live, cache_modifier=".wt")
        else:
            ASM: tl.constexpr = "{.reg .pred p; setp.ne.u32 p, $3, 0; @p st.release.sys.b64 [$1], $2; mov.u32 $0, 0;}"
            given = [words.to(tl.int64), tl.full(live.shape, 0, tl.int64) + value, live.to(tl.int32)]
            tl.inline_asm_elementwise(ASM, "=r,l,l,r", given, tl.int32, False, 1)

    @triton.jit
    def read(words, live):
        """0 where it is not `live`."""
        if is_hip():  # hidden addresses, or Triton would make a buffer load, which most of these GPUs cache
            hidden = tl.where(live, words.to(tl.int64), 0).to(words.dtype)
            seen = tl.load(hidden, live, other=0, cache_modifier=".cv", volatile=True)
        else:
            ASM: tl.constexpr = "{.reg .pred p; setp.ne.u32 p, $2, 0; mov.u64 $0, 0; @p ld.acquire.sys.b64 $0, [$1];}"
            given = [words.to(tl.int64), live.to(tl.int32)]
            seen = tl.inline_asm_elementwise(ASM, "=&l,l,r", given, tl.int64, False, 1)
        return seen
