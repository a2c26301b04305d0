"""`train.shard_size`, and optimizers that need whole matrices under fsdp."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import runner
from runner.optim.elementwise import steps_each_alone
from tests.support import toys
from tests.support.exact import assert_same_bits, mixed
from tests.support.runs import assert_close, assert_same_run, curve, history, weights
from tests.support.toys import interrupt_at

pytestmark = pytest.mark.slow

HYBRID = "train.strategy=fsdp", "train.shard_size=2"
MATRICES = ["up.weight", "down.weight"]
OTHERS = ["embedding", "norm", "bias", "gain", "attention", "spare"]
MUON = {"muon": {"name": "Muon", "params": MATRICES, "lr": 0.02}, "adamw": {"params": OTHERS, "lr": 0.01}}


def test_a_run_goes_from_fsdp_to_zero3_to_hybrid_to_one_process(fit_on):
    route = [(3, ["train.strategy=fsdp"]), (2, ["train.strategy=zero3"]), (4, HYBRID), (1, [])]
    for leg, (processes, overrides) in enumerate(route, 1):
        result = fit_on(processes, toys.language(), *overrides, callbacks=[interrupt_at(3 * leg + 1)])
    assert [line["processes"] for line in history(result.run_dir, "start")] == [3, 2, 4, 1]
    task, steps = toys.plain_language()
    assert_close(weights(result.run_dir), task.state_dict())
    assert curve(result.run_dir) == pytest.approx([loss for loss, *_ in steps], rel=1e-5)
    assert curve(result.run_dir, "train/grad_norm") == pytest.approx([norm for *_, norm in steps], rel=1e-5)


@pytest.mark.parametrize(("processes", "size"), [(4, 2), (2, 1), (2, 8)])
def test_micro_batches_that_take_different_ways_match_one_process_and_resume(fit_on, processes, size):
    config = mixed(["tied", "frozen", "unused", "branches", "dropout", "scalar"], 11, 1, exact=False)
    config["optimizer"] = {"name": "SGD", "lr": 0.1, "weight_decay": 0.1}
    layout = "train.strategy=fsdp", f"train.shard_size={size}"
    hybrid = fit_on(processes, config, *layout, "name=hybrid")
    assert_close(weights(hybrid.run_dir), weights(runner.fit(config, overrides=["name=alone"]).run_dir))
    for stop in (3, 99):
        resumed = fit_on(processes, config, *layout, callbacks=[interrupt_at(stop)])
    assert_same_run(resumed.run_dir, hybrid.run_dir)


def test_only_the_last_micro_batch_crosses_between_groups(on):
    def crossings(micro_batch_size):
        calls, all_reduce = [], dist.all_reduce

        def counted(tensor, *args, group=None, **kwargs):
            calls.extend([tensor.numel()] if group is not None and group.size() == 2 else [])
            return all_reduce(tensor, *args, group=group, **kwargs)

        config = toys.language(name=f"cut{micro_batch_size}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_reduce", counted)
            runner.fit(config, overrides=[*HYBRID, f"data.micro_batch_size={micro_batch_size}", "train.steps=2"])
        return calls

    once, thrice = on(4, lambda: (crossings(3), crossings(1)))[0]
    assert once == thrice != []


def test_a_group_that_drifts_is_named_and_the_run_goes_back(fit_on):
    def flip(run):
        if run.rank == 3 and not history(run.run_dir, "drift"):
            run.task.embedding.weight.detach().to_local().mul_(1.01)

    config = toys.language(checkpoint={"every_steps": 2})
    result = fit_on(4, config, *HYBRID, callbacks=[runner.on("after_step", flip, once=4)])
    assert [line["outcome"] for line in history(result.run_dir, "drift")] == ["went back"]
    assert_close(weights(result.run_dir), toys.plain_language()[0].state_dict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(HYBRID, "3 processes do not form groups"), (["train.shard_size=3"], "is for fsdp, and the strategy is ddp")],
)
def test_a_size_that_cannot_hold_is_refused(fit_on, overrides, message):
    with pytest.raises(runner.InputError, match=message):
        fit_on(3, toys.language(), *overrides)
    assert runner.fit(toys.language(), overrides=HYBRID, debug=True).step == 5


@pytest.mark.parametrize(
    ("optimizers", "precision"),
    [(MUON, "fp32"), (MUON, "fp16"), ({"main": {"name": "Adafactor", "params": ["*"]}}, "fp32")],
)
def test_whole_matrices_give_the_same_bits_on_any_layout(fit_on, optimizers, precision):
    config = mixed(precision=precision) | {"optimizer": {}, "optimizers": optimizers}
    for leg, (processes, overrides) in enumerate([(3, HYBRID[:1]), (4, HYBRID), (2, []), (2, HYBRID)], 1):
        moved = fit_on(processes, config, *overrides, callbacks=[interrupt_at(2 * leg)] * (leg < 4))
    assert_same_bits(moved.run_dir, runner.fit(config, overrides=["name=alone"]).run_dir)


def test_muon_beside_adamw_matches_plain_torch_and_each_matrix_has_one_owner(on):
    """One micro-batch a step, since Muon's bf16 iteration turns any other order of addition into 1e-3."""
    optimizers = {
        "muon": {"name": "Muon", "params": ["linear.weight"], "lr": 0.02},
        "adamw": {"params": ["embedding", "norm", "linear.bias"], "lr": 0.01},
    }
    config = toys.language(optimizer={}, optimizers=optimizers, schedule={"name": "constant"})

    def fit():
        held = []
        note = runner.on("after_run", lambda run: held.extend(filter(None, run.optimizers["muon"].state.values())))
        overrides = ["train={strategy: fsdp, epochs: 1, clip_grad_norm: null}", "data.micro_batch_size=11"]
        runner.fit(config, overrides=overrides, callbacks=[note])
        return [tuple(state["momentum_buffer"].shape) for state in held]

    assert on(2, fit) == [[(7, 7)], [(7, 7)]]
    torch.manual_seed(0)
    task = toys.Language()
    matrices = [block.linear.weight for block in task.blocks]
    rest = [each for each in task.parameters() if each.requires_grad and all(each is not one for one in matrices)]
    plain = torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01, fused=True)
    for batch in torch.utils.data.DataLoader(toys.Sentences(23), batch_size=11):
        task(batch)["loss"].backward()
        for optimizer in plain:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(weights("runs/run"), task.state_dict())


class SharingItself(torch.optim.Adafactor):
    def step(self):
        super().step()
        dist.all_reduce(self.param_groups[0]["params"][0].detach())


def test_an_optimizer_that_communicates_by_itself_is_not_given_whole_matrices(on):
    def trial():
        return [
            steps_each_alone(kind([nn.Parameter(torch.ones(2, 2))])) for kind in (torch.optim.Adafactor, SharingItself)
        ]

    assert on(2, trial) == [[True, False]] * 2
