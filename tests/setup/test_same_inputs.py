"""What a run has stored is taken up again only for the same inputs."""

import shutil
import sys
from functools import partial
from pathlib import Path

import lightning
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import runner
from runner.tasks import Supervised
from runner.tools.evaluate import evaluate
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.language_models import causal_lm
from tests.support.runs import contents, saved_steps, written
from tests.support.toys import interrupt_at

CONFIG = toys.bare(data={"batch_size": 8}, train={"steps": 4}, schedule={"name": "constant"})


def fit(*overrides, stop=99, **objects):
    objects = {"task": toys.supervised(), "train": toys.points(16)} | objects
    return runner.fit(CONFIG, overrides=overrides, callbacks=[interrupt_at(stop)], **objects)


class Fold(Dataset):
    """It reads lazily, keeps a cache and counts its reads."""

    def __init__(self, fold, reads=0):
        self.fold, self.reads, self.cache = fold, reads, {}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        return self.cache.setdefault(index, toys.points(16, self.fold)[index])


class Weighted(lightning.LightningModule):
    def __init__(self, weight, num_workers=0, strategy="ddp"):
        super().__init__()
        self.save_hyperparameters()
        self.net = toys.net()

    def training_step(self, batch):
        return self.hparams.weight * functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Configured(Supervised):
    def __init__(self, settings):
        super().__init__(toys.net())
        self.settings = settings


def scaled(factor):
    return lambda prediction, target: factor * functional.cross_entropy(prediction, target)


def with_activation(kind):
    return Supervised(nn.Sequential(nn.Linear(5, 9), kind(), nn.Linear(9, 3)))


CHANGES = {
    "other rows": ("train", lambda n: Subset(toys.points(32), range(n, 32, 2)), "content of data.train"),
    "a lazy fold": ("train", Fold, "has fold=1"),
    "a loss": ("task", lambda n: Supervised(toys.net(), ["cross_entropy", "nll"][n]), "loss=nll_loss"),
    "a loss's argument": ("task", lambda n: Supervised(toys.net(), nn.CrossEntropyLoss(label_smoothing=n / 2)), "=0.5"),
    "a partial": ("task", lambda n: Supervised(toys.net(), partial(functional.nll_loss, ignore_index=n)), "index=1"),
    "a closure": ("task", lambda n: Supervised(toys.net(), scaled(n + 0.5)), "1.5"),
    "dropout": ("task", lambda n: Supervised(toys.net(n / 2)), "Dropout.p=0.5"),
    "an activation": ("task", lambda n: with_activation([nn.Tanh, nn.Sigmoid][n]), "modules=.*Sigmoid"),
    "a hyperparameter": ("task", lambda n: runner.tasks.Lightning(Weighted(n + 1)), "hparams.weight=2"),
    "a setting in a dict": ("task", lambda n: Configured({"rank_weight": n}), "settings.rank_weight=1"),
    "LoRA's alpha": ("task", lambda n: Configured(peft.LoraConfig(lora_alpha=n + 1)), "lora_alpha=2"),
    "a model's config": ("task", lambda n: Configured(transformers.LlamaConfig(attention_dropout=n / 2)), "=0.5"),
    "a few labels": ("train", lambda n: [(torch.ones(5), n * (index == 1)) for index in range(99)], "content"),
    "a first collate function": ("collate", lambda n: [None, default_collate][n], "default_collate"),
    "a collate function": ("collate", lambda n: [default_collate, lambda rows: default_collate(rows)][n], "lambda"),
}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 99])
@pytest.mark.parametrize("change", CHANGES)
def test_another_object_is_refused_by_a_resume_and_by_a_finished_run(change, stop):
    argument, make, message = CHANGES[change]
    key = {"train": "data.train", "collate": "data.collate"}.get(argument, argument)
    fit(stop=stop, **{argument: make(0)})
    before = contents("runs")
    with pytest.raises(runner.InputError, match=rf"(?s){message}.*allow_changes=\[{key}\]"):
        fit(**{argument: make(1)})
    assert contents("runs") == before
    assert fit(stop=3, **{argument: make(0)}).step >= 3
    assert fit(f"train.allow_changes=[{key}]", **{argument: make(1)}).step == 4


def test_objects_that_training_has_changed_are_still_the_same():
    class Cooling(Supervised):
        def __init__(self, temperature):
            super().__init__(toys.net())
            self.temperature = temperature

        def after_step(self, run):
            self.temperature /= 2

    objects = {"task": Cooling(1.0), "train": Fold(0)}
    for stop in (1, 2):
        fit(stop=stop, **objects)
    assert fit(task=Cooling(1.0), train=Fold(0)).status == "finished"


def test_a_cache_in_memory_or_on_disk_and_a_setting_of_the_layout_are_no_change():
    class Cached(Fold):
        def __getitem__(self, index):
            with Path(self.file).open("a") as file:
                file.write("more")
            return super().__getitem__(index)

    data = Cached(0)
    data.file = "features.bin"
    for stop in (1, 2, 3):
        data.settings = {"num_workers": stop, "size": 8}
        assert fit(stop=stop, train=Subset(data, range(16))).step == stop


def test_a_hugging_face_stream_is_known_by_its_files_in_a_new_process():
    def launch(stop, code):
        stopping = f"callbacks=[{{_target_: tests.support.toys.interrupt_at, step: {stop}}}]"
        return lockstep("run", "job.yaml", stopping, code=code)

    stream = {"_target_": "datasets.load_dataset", "path": "json", "data_files": "rows.jsonl", "split": "train"}
    data = {"train": stream | {"streaming": True}, "batch_size": 2}
    written(CONFIG | {"task": {"_target_": f"{__name__}.Summing"}, "data": data}, "job.yaml")
    Path("rows.jsonl").write_text('{"x": 1.0}\n' * 8)
    launch(1, code=75)
    assert "warning" not in launch(2, code=75)
    Path("rows.jsonl").write_text('{"x": 2.0}\n' * 8)
    with pytest.raises(runner.InputError, match=r"content of data\.train"):
        runner.fit("job.yaml")


class Summing(runner.Task):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return (self.scale * batch["x"]).mean()


def test_a_hyperparameter_of_the_layout_may_change():
    fit(stop=2, task=runner.tasks.Lightning(Weighted(1)))
    assert fit(task=runner.tasks.Lightning(Weighted(1, num_workers=4, strategy="fsdp"))).status == "finished"


def test_scores_on_other_validation_data_are_not_ranked_with_the_earlier_ones():
    x, y = toys.points(16).tensors
    first = fit("eval.every_steps=1", stop=3, val=TensorDataset(x, y))
    result = fit("eval.every_steps=4", val=TensorDataset(1000 * x, 2 - y))
    assert result.best["step"] == 4 and result.best["value"] > first.best["value"]
    assert first.best["step"] in saved_steps("runs/run")
    with pytest.raises(runner.InputError, match=r"(?s)content of data.val.*has finished"):
        fit(val=TensorDataset(x, y))
    with pytest.raises(runner.InputError, match=r"(?s)without data.test.*has finished"):
        fit(val=TensorDataset(1000 * x, 2 - y), test=TensorDataset(x, y))


def test_a_finished_run_is_not_the_result_of_other_code_and_an_unfinished_one_may_be_mended():
    def launch(name, loss, stop=99):
        sys.modules.pop("edited", None)
        Path("edited.py").write_text(
            "from tests.support import toys\n"
            "class Task(toys.Language):\n"
            f"    def forward(self, batch):\n        return {loss}\n"
        )
        config = toys.language(name=name, task={"_target_": "edited.Task"})
        return runner.fit(config, overrides=["train.steps=2"], callbacks=[interrupt_at(stop)]).status

    loss = "super().forward(batch)['loss']"
    assert launch("mended", loss, stop=1) == "interrupted" and launch("mended", f"2 * {loss}") == "finished"
    assert launch("mended", f"2 * {loss}  # a comment") == "finished"
    with pytest.raises(runner.InputError, match=r"Task\.forward has other code"):
        launch("mended", f"300 * {loss}")


def test_a_run_keeps_to_the_weights_that_it_began_with():
    for seed in (0, 1):
        fit(f"name=base{seed}", train=toys.points(16, seed))
    fit("train.init_from=runs/base0", stop=1)
    with pytest.raises(runner.InputError, match=r"train\.init_from=runs/base0, and now it is runs/base1"):
        fit("train.init_from=runs/base1")
    fit(stop=2)  # a resume need not repeat it
    shutil.copytree("runs/base0", "first")
    shutil.rmtree("runs/base0")
    shutil.copytree("runs/base1", "runs/base0")
    assert fit("train.init_from=runs/base0").status == "finished"  # its first steps are made, whatever is there now
    with pytest.raises(runner.InputError, match=r"train\.init_from holds other weights"):
        fit("train.init_from=runs/base0")
    shutil.rmtree("runs/base0/checkpoints")
    assert fit("train.init_from=runs/base0").status == "finished"


def test_an_adapter_is_never_put_on_another_base():
    base = causal_lm().model
    base.save_pretrained("base")
    rows = {"_target_": "tests.support.language_models.token_rows", "count": 8}
    task = {"_target_": "runner.hf.CausalLM", "model": "base", "lora": {"r": 2, "target_modules": ["q_proj"]}}
    config = toys.bare(task=task, data={"train": rows, "val": rows, "batch_size": 4}, train={"steps": 4})
    run_dir = runner.fit(config, overrides=["train.precision=bf16"], callbacks=[interrupt_at(2)]).run_dir
    runner.load_task(run_dir)
    base.model.layers[1].mlp.up_proj.weight.data.mul_(1.01)
    base.save_pretrained("base")
    for use in (
        lambda: runner.fit(run_dir / "config.yaml"),
        lambda: export(run_dir, "last", None),
        lambda: evaluate(str(run_dir / "config.yaml"), "last", []),
    ):
        with pytest.raises(runner.InputError, match=r"layers\.1\.mlp\.up_proj\.weight is no longer the one"):
            use()
