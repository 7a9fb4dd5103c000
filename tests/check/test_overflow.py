"""The overflow analysis on small kernels: each fault at the first size that has it, and not at the size before."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from anymoe.check.overflow import verdict


def empty(*size, dtype=torch.int8):
    return torch.empty(size, dtype=dtype, device="meta")


def ints(*size):
    return empty(*size, dtype=torch.int32)


def overflow(found, source):
    """The one problem, which must be an overflow on the line that holds `source`."""
    [problem] = found
    assert problem.value is not None, problem.message
    assert source in linecache.getline(*problem.place)
    return problem


def unknown(found):
    return bool(found) and all(problem.value is None for problem in found)


@triton.jit
def rows(x, count, stride, CAST: tl.constexpr):
    row = tl.program_id(0) * 64 + tl.arange(0, 64)
    if CAST == "early":
        start = row.to(tl.int64) * stride
    elif CAST == "late":
        start = (row * stride).to(tl.int64)
    elif CAST == "undone":
        start = (row.to(tl.int64) * stride).to(tl.int32)
    elif CAST == "unsigned":
        start = row.to(tl.uint32) * stride
    else:
        start = row * stride
    tl.store(x + start, 0, row < count)


@pytest.mark.parametrize(
    ("cast", "bits", "source"),
    [
        ("none", 31, "start = row * stride"),
        ("late", 31, "(row * stride).to"),
        ("undone", 31, ".to(tl.int32)"),
        ("unsigned", 32, "tl.uint32"),
    ],
)
def test_a_masked_tail_is_judged_to_the_row(problems, cast, bits, source):
    def judge(count):
        return problems(rows, (triton.cdiv(count, 64),), empty(count, 7000), count, 7000, CAST=cast)

    last = 2**bits // 7000  # the last row that can be reached
    assert (last + 1) % 64
    assert judge(last + 1) == []
    assert overflow(judge(last + 2), source).value == (last + 1) * 7000


def test_widening_first_is_safe(problems):
    assert problems(rows, (2**24,), empty(2**30, 7000), 2**30, 7000, CAST="early") == []


def test_an_empty_grid_is_safe(problems):
    assert problems(rows, (0,), empty(1), 2**30, 7000, CAST="none") == []


@triton.jit
def mask_bound(x, height, width):
    index = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(x + index, 0, index < height * width)


def test_a_mask_bound_that_reaches_2_to_the_31(problems):
    assert problems(mask_bound, (2**21,), empty(2**31), 2**16, 2**15 - 1) == []
    problem = overflow(problems(mask_bound, (2**21,), empty(2**31), 2**16, 2**15), "height * width")
    assert problem.value == 2**31
    assert "mask" in problem.message


@triton.jit
def folded(x, A: tl.constexpr):
    tl.store(x + tl.program_id(0) * A * A, 0)


def test_a_product_that_the_compiler_folds_to_zero(problems):
    assert overflow(problems(folded, (2,), empty(2**32 + 1), A=2**16), "A * A").value == 2**32


@triton.jit
def cancelling(x, big):
    tl.store(x + ((tl.program_id(0) + big) * big - big * big), 0)


def test_a_wrap_that_cancels_is_harmless(problems):
    assert problems(cancelling, (100,), empty(2**30), 2**20) == []


@triton.jit
def walks(x, count, stride, HOW: tl.constexpr):
    offset = tl.arange(0, 16)
    if HOW == "for":
        for _ in range(count):
            tl.store(x + offset, 0)
            offset += stride
    elif HOW == "nested":
        for _ in range(count // 8):
            for _ in range(8):
                tl.store(x + offset, 0)
                offset += stride
    elif HOW == "while":
        done = 0
        while done < count:
            tl.store(x + offset, 0)
            offset += stride
            done += 1
    else:
        pointers = x + offset
        for _ in range(count):
            tl.store(pointers, 0)
            pointers += stride


@pytest.mark.parametrize("how", ["for", "nested", "while"])
def test_a_loop_carried_offset(problems, how):
    assert problems(walks, (1,), empty(2**19, 4096), 2**19, 4096, HOW=how) == []
    problem = overflow(problems(walks, (1,), empty(2**20, 4096), 2**20, 4096, HOW=how), "offset += stride")
    assert problem.value == (2**20 - 1) * 4096 + 15
    assert "before the loop" in problem.message


def test_a_loop_carried_pointer_is_safe(problems):
    assert problems(walks, (1,), empty(2**30, 4096), 2**30, 4096, HOW="pointer") == []


@triton.jit
def strides_to(x, stop):
    for start in range(0, stop, 1024):
        tl.store(x + start, 0)


def test_a_loop_counter_that_steps_past_the_limit(problems):
    assert problems(strides_to, (1,), empty(2**31), 2**31 - 1024) == []
    assert overflow(problems(strides_to, (1,), empty(2**31), 2**31 - 1023), "range(").value == 2**31


@triton.jit
def times(a, b):
    if b == 0:
        return 0
    return a * b


@triton.jit
def branches(x, count, stride, EARLY: tl.constexpr):
    row = tl.program_id(0)
    if EARLY:
        if row >= count:
            return
        tl.store(x + times(row, stride), 0)
    elif row < count:
        tl.store(x + row * stride, 0)
    else:
        tl.store(x + row.to(tl.int64) * stride, 0)


@pytest.mark.parametrize(("early", "source"), [(True, "a * b"), (False, "x + row * stride")])
def test_a_branch_bounds_its_body(problems, early, source):
    x = empty(2**20, 4096)
    assert problems(branches, (2**20,), x, 2**19, 4096, EARLY=early) == []
    assert overflow(problems(branches, (2**20,), x, 2**19 + 1, 4096, EARLY=early), source).value == 2**31


@triton.jit
def rounds_up(x, count):
    tl.store(x + tl.cdiv(count, 128), 0)


def test_tritons_own_helpers_are_reported_at_the_call(problems):
    assert overflow(problems(rounds_up, (1,), empty(2**25), 2**31 - 1), "tl.cdiv(count").value == 2**31 + 126


@triton.jit
def gathers(x, table, stride, WIDE: tl.constexpr):
    start, end = tl.load(table + tl.program_id(0)), tl.load(table + tl.program_id(0) + 1)
    for first in range(start, end, 32):
        row = first + tl.arange(0, 32)
        index = row.to(tl.int64) if WIDE else row
        tl.store(x + index[:, None] * stride + tl.arange(0, 16)[None, :], 0, (row < end)[:, None])


def test_rows_loaded_from_memory_may_select_any_row(problems):
    assert problems(gathers, (8,), empty(2**19, 4096), ints(9), 4096, WIDE=False) == []
    assert problems(gathers, (8,), empty(2**22, 4096), ints(9), 4096, WIDE=True) == []
    found = problems(gathers, (8,), empty(2**19 + 1, 4096), ints(9), 4096, WIDE=False)
    assert overflow(found, "index[:, None] * stride").value == 2**31


def test_offsets_count_elements_not_bytes(problems):
    assert problems(gathers, (8,), empty(2**19, 4096, dtype=torch.float32), ints(9), 4096, WIDE=False) == []


def test_a_view_that_might_be_overrun_into_a_large_storage_is_unknown(problems):
    assert unknown(problems(gathers, (8,), empty(2**20, 4096)[:100], ints(9), 4096, WIDE=False))


@triton.jit
def two_indices(x, table, outer, inner):
    first, second = tl.load(table), tl.load(table + 1)
    tl.store(x + first.to(tl.int64) * outer + second * inner, 0)


def test_a_loaded_index_need_only_cover_its_own_axis(problems):
    assert problems(two_indices, (1,), empty(512, 2048, 4096), ints(2), 2048 * 4096, 4096) == []


def test_two_loaded_indices_on_one_axis_are_unknown(problems):
    assert unknown(problems(two_indices, (1,), empty(2**20, 4096), ints(2), 4096, 4096))


@triton.jit
def sums_sizes(x, sizes, groups, width):
    offset = 0
    for group in range(groups):
        tl.store(x + offset, 0)
        offset += tl.load(sizes + group) * width


def test_a_running_sum_of_loaded_sizes(problems):
    assert problems(sums_sizes, (1,), empty(2**19, 4096), ints(8), 8, 4096) == []
    found = problems(sums_sizes, (1,), empty(2**20, 4096), ints(8), 8, 4096)
    assert any(problem.value and problem.value >= 2**31 for problem in found)


@triton.jit
def persistent(w, sizes, groups, N, K, WIDE: tl.constexpr):
    tile, passed = tl.program_id(0), 0
    for group in range(groups):
        row_tiles = tl.cdiv(tl.load(sizes + group), 64)
        tiles = row_tiles * tl.cdiv(N, 64)
        while tile >= passed and tile < passed + tiles:
            cols = (tile - passed) // row_tiles * 64 + tl.arange(0, 64)
            first = group.to(tl.int64) * N if WIDE else group * N
            tl.store(w + (first + cols) * K, 0, cols < N)
            tile += tl.num_programs(0)
        passed += tiles


def test_a_persistent_grouped_gemm_that_walks_its_groups(problems):
    def judge(groups, wide):
        return problems(persistent, (132,), empty(groups * 4096, 5120), ints(groups), groups, 4096, 5120, WIDE=wide)

    assert judge(102, wide=False) == judge(128, wide=True) == []
    assert overflow(judge(103, wide=False), "(first + cols) * K").value == (103 * 4096 - 1) * 5120


@triton.jit
def masked_turns(x, sizes, groups, STEP: tl.constexpr):
    tile, passed = tl.program_id(0), 0
    for group in range(groups):
        tiles = tl.load(sizes + group)
        while tile - passed < tiles:
            tl.store(x, 0)
            tile = (tile & 2**30 - 1) + STEP
        passed += tiles


def test_a_mask_bounds_a_value_that_nested_loops_carry(problems):
    assert problems(masked_turns, (132,), empty(1), ints(128), 128, STEP=132) == []
    assert problems(masked_turns, (132,), empty(1), ints(128), 128, STEP=2**31 - 100) != []


@triton.jit
def loaded_bound(x, sizes, width):
    index = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(x + index, 0, index < tl.load(sizes) * width)


def test_a_loaded_count_times_a_width_in_a_mask_is_unknown(problems):
    assert unknown(problems(loaded_bound, (2**22,), empty(2**20, 4096), ints(1), 4096))


@triton.jit
def spare_programs(x, used, stride):
    if tl.program_id(0) < tl.load(used):
        tl.store(x + tl.program_id(0) * stride, 0)


def test_programs_that_only_data_keeps_inside_the_tensor(problems):
    assert problems(spare_programs, (2**20,), empty(1000, 4096), ints(1), 4096) == []
    overflow(problems(spare_programs, (2**20,), empty(2**20, 4096), ints(1), 4096), "* stride")


@triton.jit
def doubles(x, count):
    offset = 1
    for _ in range(count):
        offset *= 2
    tl.store(x + offset, 0)


@triton.jit
def from_assembly(x, stride):
    row = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    tl.store(x + row * stride, 0)


def test_what_is_not_modelled_is_unknown(problems):
    assert unknown(problems(doubles, (1,), empty(2**41), 40))
    assert unknown(problems(from_assembly, (1,), empty(2**41), 2**30))


@triton.jit
def hashes(x, ROUNDS: tl.constexpr, TYPE: tl.constexpr):
    state = tl.program_id(0).to(TYPE)
    for _ in tl.static_range(ROUNDS):
        state = state * 1103515245 + 12345
    tl.store(x + state % 1000, 0)


@pytest.mark.parametrize(("rounds", "kind"), [(2, tl.int32), (5, tl.int32), (6, tl.int32), (6, tl.int64)], ids=str)
def test_a_remainder_of_a_value_that_has_wrapped_many_times(problems, rounds, kind):
    overflow(problems(hashes, (64,), empty(1000), ROUNDS=rounds, TYPE=kind), "state * 1103515245")


@triton.jit
def chooses(x, ROUNDS: tl.constexpr):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    for _ in tl.static_range(ROUNDS):
        index = tl.where(index % 2 == 0, index // 2, index * 3 + 1)
    tl.store(x + index, 0)


@pytest.mark.exhaustive
def test_a_long_chain_of_choices_takes_few_searches(problems, monkeypatch):
    searches, search = [], verdict.search
    monkeypatch.setattr(verdict, "search", lambda *args: searches.append(args) or search(*args))
    assert problems(chooses, (1024,), empty(2**33), ROUNDS=40)
    assert len(searches) < 10


@triton.jit
def shuffles(x, stride, HOW: tl.constexpr):
    row = tl.arange(0, 64)
    if HOW == "reshape":
        row = tl.reshape(tl.trans(tl.reshape(row, 4, 16)), 64)
    elif HOW == "split":
        low, high = tl.split(tl.reshape(row, 32, 2))
        row = tl.reshape(tl.join(high, low), 64)
    elif HOW == "sort":
        row = tl.sort(row, descending=True)
    elif HOW == "max":
        row = tl.max(row)
    else:
        row = tl.cumsum(row * 0 + 1) - 1
    tl.store(x + row * stride, 0)


@pytest.mark.parametrize("how", ["reshape", "split", "sort", "max", "cumsum"])
def test_values_are_followed_between_lanes(problems, how):
    assert problems(shuffles, (1,), empty(2**32), 2**31 // 63, HOW=how) == []
    found = problems(shuffles, (1,), empty(2**32), 2**31 // 63 + 1, HOW=how)
    assert overflow(found, "row * stride") if how in ("reshape", "split") else unknown(found)


@triton.jit
def describes(x, height, step):
    blocks = tl.make_tensor_descriptor(x, [height, 16], [16, 1], [16, 16])
    blocks.store([tl.program_id(0) * step, 0], tl.zeros((16, 16), tl.int8))


def test_a_descriptors_coordinates(problems):
    assert problems(describes, (2**10,), empty(2**30, 16), 2**30, 2**20) == []
    overflow(problems(describes, (2**12,), empty(2**30, 16), 2**30, 2**20), "* step")
