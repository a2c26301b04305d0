"""`train.parallel` and fp8, with the tensors on GPUs."""

import pytest

import runner
from tests.support import parallel, toys
from tests.support.gpus import over_nccl, waits_in_a_step
from tests.support.runs import assert_close, curve, weights

pytest.importorskip("transformers", reason="needs the hf extra")
KINDS = [("llama", "context"), ("gpt", "tensor"), ("moe", "expert")]


@over_nccl
@pytest.mark.parametrize(("model", "kind"), KINDS)
def test_each_kind_gives_one_devices_weights_through_a_resume_under_fsdp(fit_on, model, kind):
    data = "whole" if model == "gpt" else "chats"
    config = parallel.config(model, data, parallel={kind: 2}, device="cuda")
    fit_on(2, config, callbacks=[toys.interrupt_at(2)])
    split = fit_on(2, config, "train.strategy=fsdp")
    assert_close(
        weights(split.run_dir), weights(runner.fit(parallel.config(model, data, "one", device="cuda")).run_dir)
    )


@over_nccl
@pytest.mark.parametrize(("model", "kind"), [*KINDS, ("llama", "tensor")])
def test_each_kind_trains_in_bf16_and_only_experts_wait_for_the_device(on, model, kind):
    data = "whole" if model == "gpt" else "chats"
    config = parallel.config(model, data, parallel={kind: 2}, device="cuda", precision="bf16", strategy="fsdp")
    config["data"]["train"]["count"] = 64
    waits = on(2, lambda: waits_in_a_step(config, ["data.batch_size=4"]))[0]
    waits = [wait for wait in waits if "teams.py" not in wait]
    assert len(waits) == (2 if kind == "expert" else 0), "one for each layer of experts"
    alone = parallel.config(model, data, "one", device="cuda", precision="bf16") | {"data": config["data"]}
    waits_in_a_step(alone, ["data.batch_size=4"])
    assert curve("runs/run", "val/loss") == pytest.approx(curve("runs/one", "val/loss"), abs=0.02)


def test_fp8_learns_as_bf16_does():
    pytest.importorskip("torchao", reason="needs the fp8 extra")
    try:
        in_fp8 = runner.fit(parallel.config("llama", name="fp8", device="cuda", precision="fp8"))
    except runner.InputError as error:
        pytest.skip(str(error))
    in_bf16 = runner.fit(parallel.config("llama", name="bf16", device="cuda", precision="bf16"))
    assert curve(in_fp8.run_dir) == pytest.approx(curve(in_bf16.run_dir), abs=0.05)
