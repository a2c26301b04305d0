"""Sums of host values, and the process group."""

import math
from collections import deque

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import runner
from runner.distributed.world import World, hops
from tests.support import toys


@given(st.integers(1, 130))
@example(1024)
def test_every_process_gets_every_value_once_in_logarithmically_many_hops(size):
    plans = {rank: deque(hops(rank, size)) for rank in range(size)}
    totals, depths = [1 << rank for rank in range(size)], [0] * size
    mail = {(rank, to): (totals[rank], 1) for rank, plan in plans.items() if plan for to in plan[0].targets}
    while any(plans.values()):
        left = sum(map(len, plans.values()))
        for rank, plan in plans.items():
            mail[rank, rank] = totals[rank], depths[rank]
            if plan and all((source, rank) in mail for source in plan[0].terms):
                values, ages = zip(*(mail.pop((source, rank)) for source in plan.popleft().terms), strict=True)
                totals[rank], depths[rank] = sum(values), max(ages)
                mail |= {(rank, to): (totals[rank], depths[rank] + 1) for to in (plan[0].targets if plan else ())}
        assert sum(map(len, plans.values())) < left, "the processes wait for each other"
    assert totals == [2**size - 1] * size
    assert max(depths) <= math.ceil(math.log(size, 4)) + 2


def test_real_processes_get_the_same_bits(on):
    def add():
        import runner
        from tests.support import toys

        runner.fit(toys.language(), overrides=["train.epochs=1"])  # starts the process group
        rank = torch.distributed.get_rank()
        return World(torch.device("cpu"), rank, 3).sum([(0.1, 1e17, -1e17)[rank], 10.0**rank])

    first, *others = on(3, add)
    assert first[1] == 111 and others == [first, first]


@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_one_process_closes_the_group_that_it_has_opened(strategy):
    for name in ("first", "second"):
        runner.fit(toys.noisy(name=name), overrides=[f"train.strategy={strategy}", "train.steps=2"])
        assert not torch.distributed.is_initialized()
