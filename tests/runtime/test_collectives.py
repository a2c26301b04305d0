"""A collective in the user's code is refused before it waits for another process."""

import pytest
import torch
import torch.distributed as dist

from runner.runtime.collectives import collectives_refused


def test_refusals_nest_and_end_with_their_blocks():
    tensor = torch.ones(1)
    with collectives_refused(LookupError):
        with collectives_refused(ArithmeticError):
            assert tensor + 1 == 2
            with pytest.raises(ArithmeticError, match=f"{__name__} calls all_reduce"):
                dist.all_reduce(tensor)
        with pytest.raises(LookupError, match=f"{__name__} calls all_reduce"):
            dist.all_reduce(tensor)
    with pytest.raises(ValueError, match="process group has not been initialized"):
        dist.all_reduce(tensor)


def test_locksteps_own_collective_passes_through_nested_refusals():
    call = eval("lambda: dist.all_reduce(torch.ones(1))", globals() | {"__name__": "runner.distributed.example"})
    with (
        collectives_refused(LookupError),
        collectives_refused(ArithmeticError),
        pytest.raises(ValueError, match="process group has not been initialized"),
    ):
        call()
