"""A calculation, not a measurement: one training step of DeepSeek-V3's routed experts on 2, 8 and 64 GPUs.

    python benchmarks/parallel/calculation.py

Each rank has 8,192 tokens in bf16, which choose 8 of 256 experts evenly within 4 of 8 groups. Speeds are assumed.
"""

import math

from anymoe.parallel.pipeline import BLOCK_WORK, MOST_BLOCKS

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, GROUPS, TOP_GROUPS, TOKENS = 7168, 2048, 256, 8, 8, 4, 8192
ROW = 2 * HIDDEN
VISIT = 4 * ROW + 12 * TOP_K  # bytes: the token, its result, their gradients; ids, weights and their gradient
EXPERTS_MS, MEMORY, NVLINK = 29.3, 3e9, 450e6  # speeds are in bytes a millisecond
CRAMPED = 132 / 116  # a product's time while it leaves 16 processors free


def chance_of_a_visit(experts):
    """That a token chooses one of so many neighbouring experts: whole groups, or a part of one."""
    size = EXPERTS // GROUPS
    groups, each, pool = max(experts // size, 1), min(experts, size), TOP_GROUPS * size
    missed = sum(
        math.comb(groups, j) * math.comb(GROUPS - groups, TOP_GROUPS - j) * math.comb(pool - j * each, TOP_K)
        for j in range(min(groups, TOP_GROUPS) + 1)
    )
    return 1 - missed / math.comb(GROUPS, TOP_GROUPS) / math.comb(pool, TOP_K)


def visits(places):
    return places * chance_of_a_visit(EXPERTS // places)


def one_way(exchange, parts, afterwards=0.0):
    """All chunks are sent in turn. Each is multiplied once it has come, and each of its blocks returns once the link
    is free. `parts` has the blocks' times, for each chunk."""
    link, computed = exchange, 0.0
    for chunk, blocks in enumerate(parts):
        computed = max(computed, exchange * (chunk + 1) / len(parts))
        for work in blocks:
            computed += work
            link = max(link, computed) + exchange / len(parts) / len(blocks)
    return max(link, computed + afterwards)


def step_ms(link_ms, chunks, slow):
    """Forward, the inputs' gradients and the weights' are each a wide product of 2/9 and a narrow one of 1/9."""
    ninth, later = EXPERTS_MS / 9 / chunks, CRAMPED if slow else 1
    first, second = (CRAMPED, later) if chunks > 1 else (1, 1)
    blocks = min(max(TOKENS * TOP_K * HIDDEN * INTERMEDIATE // chunks // BLOCK_WORK, 1), MOST_BLOCKS)
    last = [(2 * first + second / blocks) * ninth] + [CRAMPED * ninth / blocks] * (blocks - 1)
    forward = [[(2 * first + second) * ninth]] * (chunks - 1) + [last]
    reordering = (chunks > 1) * 2 * TOKENS * TOP_K * 3 * INTERMEDIATE * 2 / MEMORY
    weights = (CRAMPED + 2 * later) * ninth * chunks + reordering
    return one_way(link_ms / 4, forward) + one_way(link_ms / 4, [[(first + 2 * second) * ninth]] * chunks, weights)


def main():
    for name, ranks, machines, speed in [
        ("2 PCIe cards", 2, 1, 2.7e6),
        ("8 GPUs", 8, 1, NVLINK),
        ("64 GPUs, once a rank", 64, 64, 50e6),
        ("64 GPUs, once a machine", 64, 8, 50e6),
    ]:
        first = machines if machines > 1 else ranks
        sent = TOKENS * VISIT * visits(first) * (7 / 8 if ranks == 64 else 1 - 1 / ranks)
        link_ms, copies_ms = sent / speed, 2 * 4 * ROW * TOKENS * visits(first) / MEMORY
        if first < ranks:
            link_ms += TOKENS * visits(ranks) * VISIT * 7 / 8 / NVLINK
            link_ms += 4 * ROW * TOKENS * (visits(first) + visits(ranks)) / MEMORY
        steps = [f"{copies_ms + step_ms(link_ms, chunks, speed < NVLINK):.1f}" for chunks in (1, 2, 4)]
        print(
            f"{name}: {visits(first):.2f} visits, {sent / 1e9:.2f} GB in {sent / speed:.1f} ms, all transfers "
            f"{link_ms:.1f} ms, copies {copies_ms:.1f} ms; in turn {link_ms + copies_ms + EXPERTS_MS:.1f} ms; "
            f"overlap 1, 2, 4: {', '.join(steps)} ms"
        )


if __name__ == "__main__":
    main()
