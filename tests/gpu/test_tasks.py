"""Tasks whose tensors take another route to and from the device: a global loss, a LightningModule, predictions."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import runner
from tests.support import contrastive, toys
from tests.support.exact import assert_same_bits, through
from tests.support.gpus import skip_unless_possible
from tests.support.lightning import fit_with_lightning
from tests.support.runs import assert_close, json_lines, weights


def test_a_global_loss_ends_on_the_same_bits_on_any_layouts(on, device):
    config = contrastive.config(noisy=True, exact=True, precision="bf16", device=device.partition("=")[2])
    moved = through(on, "moved", config, [(2, "ddp"), (2, "fsdp"), (1, "ddp")])
    assert_same_bits(moved, through(on, "alone", config, [(1, "ddp")]))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_a_lightning_module_with_a_metric_gets_lightnings_weights(fit_on, device, strategy):
    skip_unless_possible(strategy, 2)
    lightning = pytest.importorskip("lightning", reason="needs Lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = toys.net()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def training_step(self, batch):
            logits = self.net(batch[0])
            loss = torch.nn.functional.cross_entropy(logits, batch[1], torch.ones(3, device=self.device))
            self.accuracy(logits, batch[1])
            self.log("train_loss", loss, on_epoch=True)
            return loss

        def train_dataloader(self):
            return DataLoader(toys.points(55), 16)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    result = fit_on(
        2, toys.bare(train={"epochs": 2, "strategy": strategy}), device, task=runner.tasks.Lightning(Module())
    )
    fit_with_lightning(lightning, theirs := Module(), max_epochs=2)
    assert_close(weights(result.run_dir), {f"model.{name}": each for name, each in theirs.state_dict().items()})


def test_predictions_are_those_of_the_model_on_a_cpu(on, fit_on, device):
    run_dir, data = fit_on(2, toys.noisy(), device).run_dir, toys.points(37, 3)
    on(2, lambda: runner.predict(run_dir, "rows.jsonl", data=data, overrides=["train.strategy=fsdp"]))
    expected = runner.load_task(run_dir, "best").model(data.tensors[0]).softmax(1).detach()
    torch.testing.assert_close(torch.tensor([row["scores"] for row in json_lines("rows.jsonl")]), expected)


@pytest.mark.parametrize("name", ["Hooked", "Adversarial", "Counting"])
def test_lightnings_hooks_sums_callbacks_and_manual_optimization(on, device, name):
    cases = pytest.importorskip("tests.tasks.test_lightning_trainer", reason="needs Lightning")
    kind = getattr(cases, name)

    def options():
        return {"max_epochs": 2, "callbacks": [cases.callbacks.EMAWeightAveraging(decay=0.7)]}

    trainer = cases.theirs(kind, **options())
    for stop in (4, None):
        metrics, _ = on(2, lambda stop=stop: cases.ours(kind, device, stop=stop, **options()).metrics)
    cases.assert_same_weights("runs/run", trainer)
    for key, expected in trainer.callback_metrics.items():
        if key.startswith("val_"):
            assert metrics[key.replace("_", "/")] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(("kind", "strategy"), [("DPO", "fsdp"), ("Distill", "ddp"), ("GRPO", "fsdp")])
def test_post_training_ends_on_the_same_bits_on_one_gpu_and_two(on, device, kind, strategy):
    cases = pytest.importorskip("tests.hf.test_post_training", reason="needs transformers")
    config = cases.config(kind)
    config["train"] |= {"exact": True, "precision": "bf16", "device": device.partition("=")[2]}
    moved = through(on, "moved", config, [(2, strategy), (1, "ddp")], every=2)
    assert_same_bits(moved, through(on, "alone", config, [(1, "ddp")]))
