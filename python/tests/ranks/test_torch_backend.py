"""The single methods of the backend "hvcore" of torch.distributed, and its errors."""

import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import hvcore

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
LAST = SIZE - 1


@pytest.fixture(scope="module", autouse=True)
def world():
    dist.init_process_group("hvcore", timeout=timedelta(seconds=60))
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["blocking", "wait", "future", "poll"])
def run(request):
    """Makes a call, and learns of its end in one of the four ways."""

    def run(function, *args, **kwargs):
        work = function(*args, **kwargs, async_op=request.param != "blocking")
        if request.param == "wait":
            assert work.wait() and work.wait() and work.is_completed()
        elif request.param == "future":
            work.get_future().wait()
        while request.param == "poll" and not work.is_completed():
            os.sched_yield()

    return run


def of_rank(rank, *shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return (torch.arange(count) % 5 + rank + 1).reshape(shape).to(dtype)


def strided(*shape):
    return torch.zeros(*shape, 2)[..., 0]


def same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "combine"),
    [
        (ReduceOp.SUM, torch.add),
        (ReduceOp.PRODUCT, torch.mul),
        (ReduceOp.MIN, torch.minimum),
        (ReduceOp.MAX, torch.maximum),
        (ReduceOp.BAND, torch.bitwise_and),
        (ReduceOp.BOR, torch.bitwise_or),
        (ReduceOp.BXOR, torch.bitwise_xor),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_operations(op, combine, dtype):
    tensors = [(of_rank(r, 7, dtype=torch.int64) % 4).to(dtype) for r in RANKS]
    expected = tensors[0].clone()
    for each in tensors[1:]:
        expected = combine(expected, each)
    dist.all_reduce(tensors[RANK], op)
    same(tensors[RANK], expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (70_000,)])
def test_all_reduce(run, shape):
    total = sum(of_rank(r, *shape) for r in RANKS)
    tensor = strided(*shape).copy_(of_rank(RANK, *shape)).requires_grad_()
    version = tensor._version
    run(dist.all_reduce, tensor, ReduceOp.AVG)
    torch.testing.assert_close(tensor, total / SIZE)
    assert tensor._version == version


def test_each_rank_has_its_own_premultiplier(run):
    tensor = of_rank(RANK, SIZE, 2)
    op = dist._make_nccl_premul_sum(RANK + 0.5)
    expected = sum(of_rank(r, SIZE, 2) * (r + 0.5) for r in RANKS)
    shard = torch.zeros(2)
    run(dist.reduce_scatter_single, shard, tensor, op)
    run(dist.all_reduce, tensor, op)
    same((shard, tensor), (expected[RANK], expected))


def test_sparse_all_reduce(run):
    def sparse(rank):
        indices = [[rank, 3, 3], [0, 1, 1]]
        values = of_rank(rank, 3, 2)
        return torch.sparse_coo_tensor(indices, values, (4, 2, 2), check_invariants=True)

    tensor = sparse(RANK)
    run(dist.all_reduce, tensor)
    assert tensor.is_coalesced()
    same(tensor.to_dense(), sum(sparse(r).to_dense() for r in RANKS))


def test_reduce_and_broadcast(run):
    tensor = of_rank(RANK, 4, dtype=torch.complex64)
    total = sum(of_rank(r, 4, dtype=torch.complex64) for r in RANKS)
    run(dist.reduce, tensor, LAST)
    same(tensor, total if RANK == LAST else of_rank(RANK, 4, dtype=torch.complex64))
    run(dist.broadcast, tensor, LAST)
    same(tensor, total)


def test_a_scalar_matches_a_tensor_of_one_element():
    tensor = torch.tensor(5.0) if RANK == 0 else torch.zeros(1)
    dist.broadcast(tensor, 0)
    assert tensor.item() == 5


def test_a_type_without_arithmetic_can_be_moved():
    tensors = [torch.zeros(3, dtype=torch.float8_e4m3fnuz) for _ in RANKS]
    dist.all_gather(tensors, of_rank(RANK, 3, dtype=torch.float8_e4m3fnuz))
    same([each.float() for each in tensors], [of_rank(r, 3) for r in RANKS])
    with pytest.raises(hvcore.UsageError, match="float8_e4m3fnuz"):
        dist.all_reduce(tensors[0])


def test_all_gather(run):
    expected = [of_rank(r, 2, 3) for r in RANKS]
    outputs = [strided(2, 3) for _ in RANKS]
    run(dist.all_gather, outputs, expected[RANK].t().contiguous().t())
    same(outputs, expected)

    outputs = [of_rank(r, 70_000) * (r == RANK) for r in RANKS]
    run(dist.all_gather, outputs, outputs[RANK])
    same(outputs, [of_rank(r, 70_000) for r in RANKS])

    uneven = [torch.zeros(r, 2) for r in RANKS]
    run(dist.all_gather, uneven, of_rank(RANK, RANK, 2))
    same(uneven, [of_rank(r, r, 2) for r in RANKS])

    stacked = strided(SIZE, 2, 3)
    run(dist.all_gather_single, stacked, expected[RANK])
    same(stacked, torch.stack(expected))

    in_place = torch.zeros(2 * SIZE, 3)
    run(dist.all_gather_single, in_place, in_place[2 * RANK :][:2].copy_(expected[RANK]))
    same(in_place, torch.cat(expected))


def test_inference_tensors_are_filled_from_another_thread():
    with torch.inference_mode():
        outputs = [torch.zeros(2) for _ in RANKS]
        future = dist.all_gather(outputs, of_rank(RANK, 2), async_op=True).get_future()
    same(future.wait(), [of_rank(r, 2) for r in RANKS])


def test_reduce_scatter(run):
    total = sum(of_rank(r, SIZE, 4) for r in RANKS)
    tensor, output = of_rank(RANK, SIZE, 4), strided(4)
    run(dist.reduce_scatter, output, list(tensor))
    same(output, total[RANK])
    run(dist.reduce_scatter_single, tensor[RANK], tensor)
    same(tensor[RANK], total[RANK])

    output = torch.zeros(600_000)
    run(dist.reduce_scatter, output, [torch.full_like(output, r) for r in RANKS])
    same(output, torch.full_like(output, SIZE * RANK))

    output = torch.zeros(RANK, 2)
    run(dist.reduce_scatter, output, [of_rank(RANK, r, 2) for r in RANKS])
    same(output, sum(of_rank(r, RANK, 2) for r in RANKS))


def test_gather_and_scatter(run):
    expected = [of_rank(r, 2, 2) for r in RANKS]
    outputs = [strided(2, 2) for _ in RANKS] if RANK == LAST else None
    stacked = torch.zeros(SIZE, 2, 2) if RANK == LAST else None
    run(dist.gather, expected[RANK], outputs, LAST)
    run(dist.gather_single, expected[RANK], stacked, LAST)
    if RANK == LAST:
        same((outputs, stacked), (expected, torch.stack(expected)))
    output = strided(2, 2)
    run(dist.scatter, output, outputs, LAST)
    same(output, expected[RANK])


def test_all_to_all(run):
    def part(sender, receiver):
        return of_rank(10 * sender + receiver, sender + receiver, 2)

    sent, expected = [part(RANK, r) for r in RANKS], [part(r, RANK) for r in RANKS]
    outputs = [strided(*each.shape) for each in expected]
    run(dist.all_to_all, outputs, sent)
    same(outputs, expected)

    outputs = [torch.zeros_like(each) for each in expected]
    run(dist.all_to_all, outputs, sent)
    same(outputs, expected)

    rows = [RANK + r for r in RANKS]
    output = strided(sum(rows), 2)
    run(dist.all_to_all_single, output, torch.cat(sent), rows, rows)
    same(output, torch.cat(expected))

    output = torch.zeros(SIZE)
    run(dist.all_to_all_single, output, torch.arange(SIZE) + 10.0 * RANK)
    same(output, 10.0 * torch.arange(SIZE) + RANK)


def test_coalesced_calls():
    group = dist.group.WORLD
    tensors = [of_rank(RANK, SIZE), of_rank(RANK, SIZE, 2)]
    totals = [sum(of_rank(r, *each.shape) for r in RANKS) for each in tensors]
    gathered = [torch.zeros(SIZE, *each.shape) for each in tensors]
    by_rank = [[torch.zeros_like(each) for each in tensors] for _ in RANKS]
    shards = [torch.zeros(1), torch.zeros(2)]
    group.all_gather_single_coalesced(gathered, tensors).wait()
    group.allgather_coalesced(by_rank, tensors).wait()
    group.reduce_scatter_single_coalesced(shards, tensors).wait()
    same(group.allreduce_coalesced(tensors).get_future().wait(), totals)
    for rank in RANKS:
        own = [of_rank(rank, *each.shape) for each in tensors]
        same(([each[rank] for each in gathered], by_rank[rank]), (own, own))
    same(shards, [each[RANK].reshape(-1) for each in totals])


def test_objects():
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, "x" * RANK)
    assert gathered == ["x" * r for r in RANKS]


def test_messages_match_by_tag():
    successor, predecessor = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    sends = [dist.isend(of_rank(RANK + tag, 50_000), successor, tag=tag) for tag in (1, 2)]
    tensor = strided(50_000)
    assert dist.recv(tensor, tag=2) == predecessor
    same(tensor, of_rank(predecessor + 2, 50_000))
    dist.irecv(tensor, predecessor, tag=1).get_future().wait()
    same(tensor, of_rank(predecessor + 1, 50_000))
    for each in sends:
        each.wait()


def test_a_barrier_completes_calls_that_nobody_waits_for():
    outputs = [[torch.zeros(2) for _ in RANKS] for _ in range(100)]
    for each in outputs:
        dist.all_gather(each, of_rank(RANK, 2), async_op=True)
    dist.barrier()
    same(outputs, [[of_rank(r, 2) for r in RANKS]] * 100)


def test_a_callback_may_wait_for_another_future():
    def double(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    threads = threading.active_count()
    for _ in range(50):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(double)
        assert future.wait().item() == SIZE**2
    assert threading.active_count() < threads + 10


def check_group_works(group=None):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == dist.get_world_size(group)


N = 3 if RANK == 0 else 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.all_reduce(torch.ones(N)), "allreduce"),
        (lambda: dist.broadcast(torch.ones(N), 0), "broadcast"),
        (lambda: dist.all_gather_single(torch.ones(SIZE * N), torch.ones(N)), "all_gather"),
        (lambda: dist.all_gather(list(torch.ones(SIZE, N)), torch.ones(N)), "all_gather"),
        (lambda: dist.reduce_scatter_single(torch.ones(N), torch.ones(SIZE * N)), "reducescatter"),
        (lambda: dist.gather(torch.ones(N), None if RANK else list(torch.ones(SIZE, N))), "gather"),
        (
            lambda: dist.scatter(torch.ones(N), None if RANK else list(torch.ones(SIZE, N)), 0),
            "scatter",
        ),
        (lambda: dist.all_to_all_single(torch.ones(SIZE * N), torch.ones(SIZE * N)), "alltoall"),
    ],
)
def test_a_mismatch_names_the_call_the_shapes_and_the_ranks(call, message):
    with pytest.raises(hvcore.MismatchError, match=message) as caught:
        call()
    rows = SIZE if message == "reducescatter" else 1
    for part in (f"[{3 * rows}]", f"[{4 * rows}]", "rank 0"):
        assert part in str(caught.value)
    check_group_works()


def test_all_to_all_fails_only_for_the_pair_that_disagrees():
    outputs = [torch.zeros(3 if (RANK, r) == (0, 1) else 4) for r in RANKS]
    work = dist.all_to_all(outputs, list(torch.ones(SIZE, 4)), async_op=True)
    if RANK < 2:
        message = r"rank 1 sends shape \[4\] to rank 0, which expects shape \[3\]"
        with pytest.raises(hvcore.MismatchError, match=message):
            work.wait()
    else:
        same(work.result(), list(torch.ones(SIZE, 4)))
    with pytest.raises(hvcore.UsageError, match="an output overlaps an input"):
        dist.all_to_all(outputs, outputs)
    check_group_works()


def test_a_mismatch_fails_the_future_and_is_logged(caplog):
    future = dist.all_reduce(torch.ones(N), async_op=True).get_future()
    with pytest.raises(RuntimeError, match=r"\[3\] on rank 0"):
        future.then(lambda done: done.value()).wait()
    assert "an asynchronous call failed" in caplog.text
    check_group_works()


def test_the_other_ranks_hear_of_a_bad_argument():
    expected = hvcore.UsageError if RANK == 0 else hvcore.MismatchError
    with pytest.raises(expected, match="the list has 5 tensors"):
        dist.all_gather(list(torch.ones(5 if RANK == 0 else SIZE, 1)), torch.ones(1))
    check_group_works()


def test_a_wait_with_a_time_limit_leaves_the_call_pending():
    group, tensor = dist.new_group(), torch.ones(1)
    if RANK == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        with pytest.raises(hvcore.WaitTimeoutError):
            work.wait(timedelta(milliseconds=10))
    dist.barrier()
    if RANK != 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
    if RANK == 0:
        dist.destroy_process_group(group)  # It completes the call first.
    work.wait()
    assert tensor.item() == SIZE


BRIEF = timedelta(milliseconds=200)


def with_group_timeout(group):
    dist.set_timeout(BRIEF, group)
    return group


@pytest.mark.parametrize(
    "call",
    [
        lambda group: dist.monitored_barrier(group, BRIEF),
        lambda group: dist.all_reduce(torch.ones(1), group=with_group_timeout(group)),
        lambda group: dist.barrier(group, True, timeout=BRIEF).get_future().wait(),
        lambda group: dist.recv(torch.ones(1), LAST, with_group_timeout(group)),
    ],
)
def test_a_timeout_says_who_is_missing(call):
    group = dist.new_group()
    if RANK == 0:
        with pytest.raises(RuntimeError, match=rf"timeout: .*[Rr]anks? (1-)?{LAST}\b.* is 0\.2"):
            call(group)
    dist.barrier()
    if RANK != 0:
        with pytest.raises(hvcore.CollectiveError, match="timeout"):
            check_group_works(group)


def test_the_limit_of_a_message_counts_only_during_its_wait():
    group, tensor = dist.new_group(), torch.zeros(1)
    receive = dist.irecv(tensor, (RANK - 1) % SIZE, with_group_timeout(group))
    with pytest.raises(hvcore.WaitTimeoutError):
        receive.wait(4 * BRIEF)
    dist.barrier()
    dist.isend(torch.ones(1), (RANK + 1) % SIZE, group).wait(timedelta(seconds=60))
    assert receive.wait(timedelta(seconds=60)) and tensor.item() == 1


def test_a_subgroup_needs_only_its_members_and_names_world_ranks():
    """This test comes last, because PyTorch then numbers new groups differently on each rank."""
    if RANK < SIZE - 2:
        return
    group = dist.new_group([LAST - 1, LAST], use_local_synchronization=True)
    check_group_works(group)
    with pytest.raises(hvcore.MismatchError, match=f"world ranks {LAST - 1}-{LAST}"):
        dist.all_reduce(torch.ones(RANK + 1), group=group)
    dist.destroy_process_group(group)
