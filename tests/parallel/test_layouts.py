"""`train.parallel` gives the model that one process does."""

import pytest

import runner
from tests.support import parallel, toys
from tests.support.runs import assert_close, assert_same_run, curve, weights

pytestmark = pytest.mark.slow


def assert_like_one_process(run_dir, model, data="whole", task=None, **train):
    alone = runner.fit(parallel.config(model, data, "alone", task, **train)).run_dir
    assert_close(weights(run_dir), weights(alone))
    for name in ("train/loss", "train/grad_norm", "train/tokens", "val/loss"):
        assert curve(run_dir, name) == pytest.approx(curve(alone, name), abs=1e-5), name


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("processes", "model", "data", "layout"),
    [
        (2, "gpt", "whole", {"context": 2}),
        (2, "gpt", "whole", {"tensor": 2}),
        (2, "llama", "chats", {"context": 2}),
        (2, "llama", "left", {"context": 2}),
        (2, "llama", "padded", {"tensor": 2}),
        (2, "moe", "padded", {"context": 2}),
        (2, "moe", "chats", {"tensor": 2}),
        (2, "moe", "chats", {"expert": 2}),
        (4, "gpt", "whole", {"tensor": 2}),
        (4, "gpt", "whole", {"tensor": 2, "context": 2}),
        (4, "llama", "padded", {"context": 4}),
        (4, "llama", "chats", {"context": 2}),
        (4, "llama", "chats", {"tensor": 2}),
        (4, "moe", "padded", {"expert": 2}),
        (4, "moe", "chats", {"expert": 4, "context": 2}),
        (4, "moe", "padded", {"expert": 2, "tensor": 2}),
    ],
    ids=str,
)
def test_the_weights_and_losses_are_those_of_one_process(fit_on, processes, model, data, layout, strategy):
    result = fit_on(processes, parallel.config(model, data, parallel=layout, strategy=strategy))
    assert_like_one_process(result.run_dir, model, data)


LORA = {"lora": {"r": 4, "target_modules": ["q_proj", "o_proj", "down_proj"], "init_lora_weights": False}}


@pytest.mark.parametrize(
    ("model", "task", "train"),
    [
        ("llama", LORA, {"parallel": {"tensor": 2, "context": 2}}),
        ("llama", LORA, {"parallel": {"tensor": 2}, "strategy": "fsdp"}),
        ("llama", {}, {"parallel": {"tensor": 2, "context": 2}, "activation_checkpointing": "LlamaDecoderLayer"}),
        (
            "llama",
            {"family": "Gemma3Text", "head_dim": 8, "sliding_window": 4},
            {"parallel": {"tensor": 2, "context": 2}},
        ),
        # transformers' plans for these leave out a query's norm and an activation's weights.
        ("llama", {"family": "Phi", "qk_layernorm": True}, {"parallel": {"tensor": 2}, "strategy": "fsdp"}),
        ("llama", {"family": "Apertus"}, {"parallel": {"tensor": 2}}),
        ("llama", {"family": "Mistral", "sliding_window": 3}, {"parallel": {"context": 2}}),
        ("moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, {"parallel": {"context": 2, "expert": 2}}),
        (
            "moe",
            {},
            {
                "parallel": {"expert": 2},
                "strategy": "fsdp",
                "shard_size": 2,
                "activation_checkpointing": "Qwen3MoeDecoderLayer",
            },
        ),
    ],
    ids=str,
)
def test_it_combines_with_the_other_features(fit_on, model, task, train):
    result = fit_on(4, parallel.config(model, "chats", task=task, **train))
    assert_like_one_process(result.run_dir, model, "chats", task)


def test_a_model_that_counts_positions_by_its_mask_is_refused_under_context(fit_on):
    opt = {"family": "OPT", "ffn_dim": 64, "word_embed_proj_dim": 32}
    with pytest.raises(runner.InputError, match="other logits for a row in pieces"):
        fit_on(2, parallel.config("llama", "left", task=opt, parallel={"context": 2}))


@pytest.mark.parametrize(
    ("model", "train"),
    [
        ("gpt", {"parallel": {"tensor": 2}}),
        ("llama", {"parallel": {"context": 2}, "strategy": "fsdp", "activation_checkpointing": "LlamaDecoderLayer"}),
    ],
    ids=["tensor", "context"],
)
def test_it_is_compiled(fit_on, capsys, model, train):
    result = fit_on(2, parallel.config(model, compile=True, **train))
    assert "runs eagerly" not in capsys.readouterr().out
    assert_like_one_process(result.run_dir, model)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("gpt", [(2, {"tensor": 2}, "ddp"), (4, {"context": 2}, "fsdp"), (4, {"tensor": 2}, "fsdp"), (1, {}, "ddp")]),
        (
            "moe",
            [
                (4, {"expert": 2}, "fsdp"),
                (2, {"tensor": 2}, "ddp"),
                (4, {"expert": 2, "tensor": 2}, "fsdp"),
                (2, {}, "zero2"),
            ],
        ),
    ],
    ids=["gpt", "moe"],
)
def test_each_step_is_made_on_another_layout(fit_on, model, layouts):
    for step, (processes, layout, strategy) in enumerate(layouts, 1):
        config = parallel.config(model, parallel=layout, strategy=strategy)
        result = fit_on(processes, config, callbacks=[toys.interrupt_at(step)] if step < 4 else [])
        if step == 3:
            saved = runner.load_task(result.run_dir, "last")
            assert saved.state_dict().keys() == runner.load_task(result.run_dir, "best").state_dict().keys()
    assert_like_one_process(result.run_dir, model)


@pytest.mark.parametrize(
    ("model", "layout", "precision"),
    [
        ("gpt", {"tensor": 2}, "fp32"),
        ("llama", {"context": 2}, "bf16"),
        ("llama", {"tensor": 2}, "bf16"),
        ("moe", {"expert": 2}, "fp32"),
    ],
    ids=str,
)
def test_an_exact_run_has_the_same_bits_on_any_number_of_processes(fit_on, model, layout, precision):
    def config(name, strategy):
        return parallel.config(
            model, "padded", name, parallel=layout, strategy=strategy, exact=True, precision=precision
        )

    two = fit_on(2, config("two", "ddp"))
    fit_on(4, config("four", "fsdp"), callbacks=[toys.interrupt_at(3)])
    four = fit_on(4, config("four", "ddp"))
    assert_same_run(four.run_dir, two.run_dir)
    if precision == "fp32":
        assert_like_one_process(two.run_dir, model, "padded")


def test_the_fingerprint_is_that_of_the_whole_weights(fit_on):
    still = {"optimizer": {"lr": 0}}
    split = fit_on(
        4, parallel.config("moe", name="split", parallel={"tensor": 2, "expert": 2}, strategy="fsdp") | still
    )
    fused = fit_on(4, parallel.config("gpt", name="fused", parallel={"tensor": 2}, strategy="fsdp") | still)
    assert split.fingerprint == runner.fit(parallel.config("moe", name="moe") | still).fingerprint
    assert fused.fingerprint == runner.fit(parallel.config("gpt", name="gpt") | still).fingerprint
