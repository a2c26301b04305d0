"""The loss over a large vocabulary, against torch's plain one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import runner
from runner.recipes import gpt
from runner.tasks import losses
from runner.tasks.outputs import read_output
from tests.support import toys
from tests.support.language_models import causal_lm, token_rows
from tests.support.memory import added_peak_mb
from tests.support.runs import assert_close, weights


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(losses._CHUNK_ELEMENTS, "cpu", 200)


def loss_and_gradients(function, parameters, dtype=torch.float32, scale=1.0):
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = function()
    return loss, torch.autograd.grad(loss * scale, [each for each in parameters if each.requires_grad])


@settings(max_examples=60)
@given(
    rows=st.integers(1, 40),
    words=st.integers(2, 70),
    bias=st.booleans(),
    frozen=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_loss_and_gradients_are_those_of_the_whole_logits(small_chunks, rows, words, bias, frozen, dtype):
    torch.manual_seed(rows)
    hidden, head = torch.randn(rows, 8, requires_grad=True), nn.Linear(8, words, bias).requires_grad_(not frozen)
    labels = torch.randint(words, (rows,))
    labels[1:][torch.rand(rows - 1) < 0.3] = -100
    (loss, gradients), (expected, expected_gradients) = (
        loss_and_gradients(function, [hidden, *head.parameters()], dtype, scale=1024)
        for function in (
            lambda: losses.linear_cross_entropy(hidden, head, labels),
            lambda: functional.cross_entropy(head(hidden), labels),
        )
    )
    torch.testing.assert_close(loss, expected)
    for actual, wanted in zip(gradients, expected_gradients, strict=True):
        assert (actual - wanted).norm() <= max(1e-6, 2 * torch.finfo(dtype).eps) * wanted.norm()
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        torch.testing.assert_close(losses.linear_cross_entropy(hidden, head, labels), expected)


def test_fp16_does_not_overflow_where_the_whole_logits_would_not(monkeypatch):
    monkeypatch.setitem(losses._CHUNK_ELEMENTS, "cpu", 4000)
    hidden, head, labels = (
        torch.full((4000, 1), 300.0),
        nn.Linear(1, 2, bias=False),
        torch.zeros(4000, dtype=torch.long),
    )
    nn.init.zeros_(head.weight)
    function = lambda: losses.linear_cross_entropy(hidden, head, labels)  # noqa: E731
    assert loss_and_gradients(function, [head.weight], torch.float16)[1][0].tolist() == [[-150], [150]]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "precision"), [("gpt", "fp32"), ("gpt", "bf16"), ("llama", "bf16")])
def test_4096_tokens_over_65536_words_add_less_than_their_logits(model, precision):
    if model == "gpt":
        task = gpt.LanguageModel(gpt.GPT(128, 32, 1, 2, vocabulary=65536), sample_bytes=0)
    else:
        task = causal_lm(layers=1, words=65536)
    config = toys.bare(data={"batch_size": 32}, train={"steps": 1, "precision": precision})
    with added_peak_mb() as peak:
        runner.fit(config, task=task, train=token_rows(32, 129))
    assert peak[0] < 512


PLAIN = ["Llama", "GPT2", "Phi", "Mixtral"]
OWN = {
    "Mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "Gemma2": {"final_logit_softcapping": 0.1, "head_dim": 8},
    "Cohere": {"logit_scale": 3.0, "eos_token_id": 1},
    "Granite": {"logits_scaling": 0.2},
    "Bamba": {"z_loss_coefficient": 0.1, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4},
}


@pytest.mark.parametrize("family", sorted({*PLAIN, *OWN}))
def test_a_model_keeps_its_own_loss(small_chunks, monkeypatch, family):
    task, calls = causal_lm(family, **OWN.get(family, {})).eval(), []
    lean = losses.linear_cross_entropy
    monkeypatch.setattr("runner.hf.lazy_logits.linear_cross_entropy", lambda *each: calls.append(1) or lean(*each))
    batch = toys.whole(token_rows(3)) | {"attention_mask": torch.tensor([[1] * 8, [1] * 8, [1] * 5 + [0] * 3])}
    if family == "Mixtral":  # its router's loss counts in training, and is taken for each document
        task, batch = task.train(), {name: rows[2:] for name, rows in batch.items()}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    actual = loss_and_gradients(lambda: read_output(task(batch))["loss"], task.parameters())
    expected = loss_and_gradients(lambda: task.model(**batch, labels=labels, use_cache=False).loss, task.parameters())
    torch.testing.assert_close(actual, expected)
    assert calls or family not in PLAIN
    assert isinstance(task.model(**batch, use_cache=False).logits, torch.Tensor)


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
def test_every_strategy_trains_with_the_chunked_loss(on, strategy):
    config = toys.bare(data={"batch_size": 3, "micro_batch_size": 1}, train={"steps": 3}, optimizer={"name": "SGD"})

    def fit(name, elements, *overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(losses._CHUNK_ELEMENTS, "cpu", elements)
            given = {"task": causal_lm(words=4000), "train": token_rows(9), "val": token_rows(3)}
            runner.fit(config, overrides=[f"name={name}", "optimizer.lr=1", *overrides], **given)

    fit("whole", 2**24)
    on(2, lambda: fit("chunked", 10_000, f"train.strategy={strategy}"))
    assert_close(weights("runs/chunked"), weights("runs/whole"))
