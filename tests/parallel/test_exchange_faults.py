"""Whatever goes wrong on one rank, every rank gets the same clear error."""

import logging
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ranks
from anymoe.parallel import AllToAllV
from anymoe.parallel.transport import connect


def make(device, transport, **changes):
    arguments = {"max_rows": 24, "width": 8, "dtype": torch.float32, "device": device, "transport": transport}
    return AllToAllV(**arguments | changes)


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


# What rank 1 does in place of `exchange(x, splits)`, and what all must then be told.
FAULTS = {
    "rank 1, splits adds up to 17 rows, but x has only 16": lambda e, x, s: e(x, s.new_tensor([9, 8, 0])),
    "rank 1, splits is [-1, 2, 0], but must not be negative": lambda e, x, s: e(x, s.new_tensor([-1, 2, 0])),
    f"rank 1, splits adds up to {2**64} rows": lambda e, x, s: e(x, s.new_tensor([2**63 - 1, 2**63 - 1, 2])),
    "rank 1, splits has 2 entries, but must have one for each of the 3 ranks": lambda e, x, s: e(x, s[:2]),
    "rank 1, splits is torch.float32, but must hold integers": lambda e, x, s: e(x, s.float()),
    "rank 1, x has width 7, but must have the exchange's, 8": lambda e, x, s: e(x[:, :7], s),
    "rank 1, x is torch.int32, but must have the exchange's dtype, torch.float32": lambda e, x, s: e(x.int(), s),
    "rank 1, x has 1 dimensions": lambda e, x, s: e(x[0], s),
    "rank 1, an extra has 3 rows, but must have as many as x": lambda e, x, s: e(x, s, s),
    "rank 1, x and its extras take 64 bytes a row, but must fit 36": lambda e, x, s: e(x, s, x),
    "ranks 0 and 1 are in different exchanges": lambda e, x, s: e(x, s, x[:, 0]),
    "must make the same calls in the same order": lambda e, x, s: e.reverse(x, s, rows=24),
}


def faulty(device, transport):
    def call(exchange, act):
        act(exchange, torch.ones(16, 8, device=device), torch.tensor([1, 2, 3], device=device))
        exchange.check()

    acts = [act if dist.get_rank() == 1 else AllToAllV.__call__ for act in FAULTS.values()]
    with mock.patch.object(connect, "_round_trip"):  # the trial would be most of this test's time
        return [error_of(call, make(device, transport, extra_bytes=4), act) for act in acts]


def test_one_ranks_bad_arguments_are_every_ranks_error(device, transport):
    first, *others = ranks.run(3, faulty, device, transport)
    assert others == [first, first]
    for error, expected in zip(first, FAULTS, strict=True):
        assert str(error).startswith("ValueError")
        assert expected in error


def overfull(device, transport):
    x, splits = torch.full((16, 8), 1.0 + dist.get_rank(), device=device), torch.tensor([16, 0], device=device)
    out, _ = make(device, transport, max_rows=32)(x, splits)
    assert dist.get_rank() == 1 or out[:, 0].tolist() == [1] * 16 + [2] * 16
    exchange = make(device, transport)
    if transport == "peer":
        from anymoe.kernels.exchange.buffers import offset_of

        rows = exchange._link.transport.buffer[offset_of(2, 0, 0) :].fill_(
            0xAB
        )  # its padding makes room for guard rows
        out, out_splits = exchange(x, splits)
        assert out.isnan().all()
        assert not out_splits.any()
        dist.barrier()
        assert (rows == 0xAB).all()
        assert "32 rows" in error_of(exchange.check)
    return error_of(exchange, x, splits)


def test_more_rows_than_the_buffer_holds(device, transport):
    too_many = "ValueError: rank 0 would receive 32 rows, but max_rows is 24"
    assert ranks.run(2, overfull, device, transport) == [too_many] * 2


def too_much_back(device, transport):
    def call(rows, sent):
        exchange = make(device, transport)
        exchange.reverse(torch.ones(30, 8, device=device), torch.tensor([sent, 0], device=device), rows=rows)
        exchange.check()

    return error_of(call, 60, 25), error_of(call, 47, 24), error_of(call, 48, 24)


def test_the_limits_of_the_way_back(device, transport):
    sent, received = (
        "rank 0 would send back 25 rows, but max_rows is 24",
        "rank 0 would receive 48 rows, but rows is 47",
    )
    assert (
        ranks.run(2, too_much_back, device, transport) == [(f"ValueError: {sent}", f"ValueError: {received}", None)] * 2
    )


def badly_made():
    rank = dist.get_rank()
    assert "get_group()" in error_of(make, "cpu", "auto", group=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    changes = [{"width": 8 + rank}, {"dtype": [torch.half, torch.bfloat16][rank]}, {"max_rows": -1}, {"width": 0}]
    errors = [error_of(make, "cpu", "auto", **change) for change in (*changes, {"timeout": 0})]
    return [*errors, error_of(make, "cpu", "nvlink"), error_of(make("cpu", "collective"), torch.ones(2, 8), [1, 1])]


def test_bad_settings():
    expected = [
        "ValueError: width is 8 on rank 0 and 9 on rank 1, but must be the same",
        "ValueError: dtype is torch.float16 on rank 0 and torch.bfloat16 on rank 1, but must be the same",
        "ValueError: max_rows is -1, but must be None or an integer of at least 0",
        "ValueError: width is 0, but must be an integer of at least 1",
        "ValueError: timeout is 0, but must be 0.001 to 1e6 s",
        "ValueError: transport is 'nvlink', but must be 'auto', 'peer' or 'collective'",
        "TypeError: splits is a list, but must be a tensor",
    ]
    assert ranks.run(2, badly_made) == [expected] * 2
    with pytest.raises(ValueError, match="init_process_group"):
        make("cpu", "auto")


def choose(device, **changes):
    """The transport that `auto` takes, what it logs, what arrives, and the error for `peer`."""
    with mock.patch.object(logging.getLogger("anymoe"), "handle") as handle:
        exchange = make(device, "auto", **changes)
    world = dist.get_world_size()
    x = torch.full((world, 8), float(dist.get_rank()), device=device)
    out, _ = exchange(x, torch.ones(world, dtype=torch.int64, device=device))
    assert out[:world, 0].tolist() == list(range(world))
    lines = [call.args[0].getMessage() for call in handle.call_args_list]
    return exchange.transport, lines, error_of(make, device, "peer", **changes)


def assert_fell_back(results, reason):
    assert {transport for transport, *_ in results} == {"collective"}
    assert sum(len(lines) for _, lines, _ in results) == 1
    assert reason in results[0][1][0]
    assert len({error for *_, error in results}) == 1
    assert results[0][2].startswith("RuntimeError: the peer transport cannot work")
    assert reason in results[0][2]


def test_cpus_take_the_collective():
    assert_fell_back(ranks.run(2, choose, "cpu"), "the device is cpu")


def sabotaged(device, how):
    from anymoe.parallel.transport import peer

    def damaged(*arguments, move=peer.exchange, **keywords):
        out, splits = move(*arguments, **keywords)
        return [out.flip(0), splits]

    def fail(*_):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    patch = {
        "probe": mock.patch.object(connect, "probe", fail),
        "memory": mock.patch.object(connect, "_allocate", fail),
        "rows": mock.patch.object(peer, "exchange", damaged),
        "host": mock.patch.object(connect.socket, "gethostname", return_value="elsewhere"),
    }[how]
    if dist.get_rank() == 1:
        patch.start()
    try:
        with mock.patch.object(connect, "_TRIAL_SECONDS", 0.5 if how == "probe" else 20):
            return choose(device)
    finally:
        mock.patch.stopall()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("world", "how", "reason"),
    [
        (3, "probe", "on rank 1, ValueError: Pointer argument"),
        (4, "memory", "on rank 1, ValueError: Pointer argument"),
        (2, "rows", "the rows of a trial exchange arrived damaged"),
        (2, "host", "the ranks are on 2 machines"),
    ],
)
def test_all_fall_back_when_one_rank_fails_the_probe(device, world, how, reason):
    assert_fell_back(ranks.run(world, sabotaged, device, how), reason)


@pytest.mark.kernels
def test_auto_takes_peer_where_it_works(device):
    assert ranks.run(2, choose, device) == [("peer", [], None)] * 2
    assert_fell_back(ranks.run(2, choose, device, max_rows=None), "max_rows is None")


def lose_a_rank(device, transport, how):
    rank, world = dist.get_rank(), dist.get_world_size()
    exchange = make(device, transport, timeout=2)
    x, splits = torch.ones(world, 8, device=device), torch.ones(world, dtype=torch.int64, device=device)
    dist.barrier()
    exchange(x, splits)
    exchange.check()
    dist.barrier()
    if rank == 1:
        time.sleep(0.1 if how == "killed" else 5.5)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5 * (rank == 2))  # those who wait for it need not all start together
    first = error_of(lambda: (exchange(x, splits), exchange.check()))
    return first, error_of(exchange, x, splits)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("world", "how"), [(4, "killed"), (3, "stuck")])
def test_a_lost_rank_is_named_by_all_the_others(device, transport, world, how):
    if device.type == "cuda" and (transport, how) != ("peer", "killed"):
        pytest.skip("new ranks are slow to start on a GPU, where this would take the same path")
    results = ranks.run(world, lose_a_rank, device, transport, how, dies=[1])
    (error,) = {error for errors in results if errors for error in errors}
    assert error.startswith("TimeoutError: rank 1 did not answer")
