"""The sum on a grid: the same bits in any order, near the true sum, and for few bytes."""

import math
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import runner
from runner.distributed.gradients.exact.grid import Grids, add_terms, prepare_terms
from tests.support import plain, toys


def grid_sum(hands, start):
    """Each hand is one process's terms."""
    total = 0
    for hand in hands:
        own, terms = torch.full((99,), start, dtype=torch.float64), [term.clone() for term in hand]
        prepare_terms(terms, [start] * len(terms))
        add_terms([own] * len(terms), terms)
        total = total + (own - start)
    return total


def fitted_start(terms, grown=1.0):
    """The start for an update that follows one whose gradients were `grown` times smaller."""
    grids, largest = Grids({}), max(term.abs().max().item() for term in terms)
    grids.follow({"w": largest / grown}, len(terms))
    while not Grids(grids.exponents).follow({"w": largest}, len(terms)):
        grids.follow({"w": largest}, len(terms))
    return grids.start("w")


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(2, 40),
    middle=st.integers(-80, 80),
    spread=st.integers(0, 40),
    grown=st.sampled_from([1e-6, 2**-8, 1, 2**8, 1e6]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_terms_of_wild_magnitudes_give_one_sum_in_any_order_and_on_any_processes(
    seed, count, middle, spread, grown, dtype
):
    generator, chance = torch.Generator().manual_seed(seed), random.Random(seed)
    exponents = torch.randint(middle - spread, middle + spread + 1, (count, 99), generator=generator)
    terms = list(
        (torch.randn(count, 99, generator=generator, dtype=torch.float64) * 2.0 ** exponents.double()).to(dtype)
    )
    start = fitted_start(terms, grown)
    alone = grid_sum([terms], start)
    for processes in (1, 2, 7):
        hands = [[] for _ in range(processes)]
        for term in chance.sample(terms, count):
            chance.choice(hands).append(term)
        assert torch.equal(grid_sum(hands, start), alone)

    true = torch.tensor([math.fsum(column) for column in torch.stack(terms).T.tolist()], dtype=torch.float64)
    assert (alone - true).abs().max() <= count * start * 2**-52


@pytest.mark.parametrize("grown", [2**-7, 1, 2**7])
def test_it_is_nearer_to_the_true_sum_than_fp32_accumulation(grown):
    terms = list(torch.randn(64, 99) * torch.logspace(-2, 0, 99))
    true = torch.stack(terms).double().sum(0)
    on_grid, accumulated = grid_sum([terms], fitted_start(terms, grown)).float(), sum(terms)
    for measure in (torch.median, torch.max):
        assert measure((on_grid / true - 1).abs()) < measure((accumulated / true - 1).abs())


def bytes_written():
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


@pytest.mark.parametrize(("micro_batches", "most"), [(1, 1.05), (4, 1.55), (16, 1.55)])
def test_under_ddp_a_step_sends_at_most_half_as_much_again_as_a_usual_one(on, micro_batches, most):
    def sent_in_step_three(exact):
        marks = []
        mark = runner.on(
            "before_step", lambda run: marks.append(bytes_written()), when=lambda _, count: count in (3, 4)
        )
        data = {"batch_size": 2 * micro_batches, "micro_batch_size": 1}
        config = plain.config(4, data, {"exact": exact}, name=str(exact), log={"every_steps": 9})
        task = runner.tasks.Supervised(nn.Sequential(nn.Linear(5, 700), nn.Linear(700, 700), nn.Linear(700, 3)))
        runner.fit(config, task=task, train=toys.points(200), callbacks=[mark])
        return marks[1] - marks[0]

    for usual, exact in on(2, lambda: (sent_in_step_three(False), sent_in_step_three(True))):
        assert 4 * 700 * 700 < usual < 5 * 700 * 700 and exact <= most * usual
