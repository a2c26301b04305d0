"""The bundled GPT."""

import pytest
import torch

from runner.recipes.gpt import GPT


@pytest.mark.parametrize("bf16", [False, True])
def test_a_position_sees_only_those_before_it(bf16):
    torch.manual_seed(0)
    model, tokens = GPT(context=8, width=16, layers=2, heads=2), torch.randint(255, (3, 8))
    changed = tokens.clone()
    changed[:, 5] += 1
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        before, after = model(tokens), model(changed)
    assert torch.equal(before[:, :5], after[:, :5]) and not torch.equal(before[:, 6:], after[:, 6:])
    torch.testing.assert_close(before.float(), model(tokens), atol=2**-7, rtol=0)  # bf16 has 8 bits, and logits are < 1
