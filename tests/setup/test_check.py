"""What `check` and `submit` find before a job waits in a queue, and what they must let through."""

import os
import shutil
from pathlib import Path

import pytest
from torch import nn

import runner
from runner.cli.main import app
from tests.support import toys
from tests.support.runs import written


class NeverBuilt(runner.Task):
    def __init__(self):
        Path("built").touch()


class Updating(NeverBuilt):
    def update(self, step):
        pass


class OwnLayer(nn.Module):
    pass


NEVER_BUILT, UPDATING = (f"task={{_target_: {__name__}.{name}}}" for name in ("NeverBuilt", "Updating"))
SPARSE = "task={_target_: torch.nn.Embedding, num_embeddings: 1e12, embedding_dim: 4096, sparse: true}"
TWO_OPTIMIZERS = "optimizers={a: {params: [tokens]}, b: {params: [blocks, positions, norm]}}"


@pytest.fixture(params=["check", "submit"])
def both(request):
    return lambda *words: command(request.param, "gpt", *words, *["--dry-run"] * (request.param == "submit"))


def command(*words):
    app(list(map(str, words)), standalone_mode=False)


def submit(*words):
    command("submit", "gpt", "--dry-run", *words)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.resume=nowhere"], "train.resume: There is no checkpoint at .*/nowhere"),
        (["train.resume=notes"], "notes is not a whole checkpoint"),
        (["train.init_from=notes"], "train.init_from: There are no weights at"),
        (["train.init_from=notes/a.txt"], "a.txt is not a safetensors file"),
        (["train.init_from=nowhere", "slurm.setup=[module load cuda, source env/bin/activate]"], "no weights"),
        (["run_dir=s3://bucket/run"], "run_dir is a URL"),
        (["train.init_from=hf://a/b", "slurm.python=python3"], "train.init_from is a URL"),
        (["data.val={_target_: runner.datasets.Records, path: notes, pattern: a.csv}"], "val.path: No file .* a.csv"),
        (["data.test.a={_target_: runner.datasets.Text, _args_: [[notes, b.txt], 8]}"], "data.test.a.path: .*b.txt"),
        (["data.train={_target_: runner.datasets.TokenFile, path: a.bin, length: 8}"], "no file or folder .*a.bin"),
        (["train.strategy=zero3", "train.compile=true"], "train.compile does not work under zero3"),
        (["train.strategy=zero3", "optimizer.name=Adafactor"], "Adafactor is not element-wise"),
        (["train.deepspeed={zero_optimization: {stage: 1}}", UPDATING], "zero1 cannot be used: the task has an update"),
        (["train.strategy=zero2", "optimizer=null", TWO_OPTIMIZERS], "there are several optimizers"),
        (["slurm.gpus_per_node=2", SPARSE], "NCCL cannot reduce sparse gradients"),
        (["slurm={gpus_per_node: 0, nodes: 2}", "train.sync_batchnorm=true"], "needs GPUs"),
        (
            ["slurm.nodes=2", "train.deepspeed={gradient_accumulation_steps: 2}"],
            "1 micro-batch per step on 2 processes",
        ),
        (["train.activation_checkpointing=Blok"], "the task has no Blok. Did you mean Block?"),
        (["optimizer.groups=[{params: [bloks], lr: 1}]"], "bloks matches no trainable parameter"),
    ],
)
def test_a_mistake_is_found_without_training(both, overrides, message):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("no weights")
    with pytest.raises(runner.InputError, match=message):
        both(*overrides)
    assert [path.name for path in Path().iterdir()] == ["notes"]


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["slurm.gpus_per_node=2", "train.strategy=zero2", "train.activation_checkpointing=Block"], None),
        (["train.strategy=fsdp", NEVER_BUILT, "train.activation_checkpointing=OwnLayer"], None),
        ([NEVER_BUILT, "train.activation_checkpointing=OwnLayr"], "Did you mean OwnLayer?"),
        (["slurm={nodes: 1-2, gpus_per_node: 4}"], "8 processes, but a batch has work for 2, so 6 will be idle"),
        (["slurm.nodes=20", "data.micro_batch_size=null"], "has work for 16, so 4 will be idle"),
        (["train.init_from=runs/first", "slurm.sbatch_options=[--dependency=afterok:7]"], "depends on makes it"),
        (["train.init_from=weights", "slurm.setup=[tar xf weights.tar]"], "slurm.setup makes it"),
        (["train.init_from=/node-local/weights"], "only the job has mounted"),
    ],
)
def test_what_may_work_is_let_through(overrides, warning, capsys):
    submit(*overrides)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == bool(warning) and all(line.startswith("warning: ") and warning in line for line in lines)
    assert not Path("built").exists()


def test_a_start_matters_only_until_the_run_has_checkpoints():
    runner.fit(toys.noisy(name="first"))
    checkpoint = next(Path("runs/first/checkpoints").iterdir())
    for start in ("runs/first", "runs/first/model.safetensors", checkpoint):
        submit(f"train.init_from={start}")
    submit(f"train.resume={checkpoint}", "train.init_from=unused")
    for start in ("train.init_from=gone", "train.resume=gone", "train.init_from=s3://gone"):
        submit("name=first", start)

    shutil.copytree("runs/first", "s3:/bucket")  # what an earlier release made of such a run_dir
    assert runner.fit(toys.noisy(run_dir="s3://bucket")).status == "finished"

    next(checkpoint.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(runner.InputError, match="is not a whole checkpoint"):
        submit(f"train.resume={checkpoint}")


@pytest.mark.parametrize("key", ["run_dir", "train.resume", "train.init_from"])
def test_a_launch_makes_no_folder_of_a_url(key):
    config = written(toys.noisy())
    with pytest.raises(runner.InputError, match=f"{key} is a URL"):
        runner.fit(config, overrides=[f"{key}=gs://bucket/run"])
    with pytest.raises(runner.InputError, match=f"{key} is a URL"):
        command("run", config, f"{key}=gs://bucket/run", "--sweep", "seed=0,1")
    assert [path.name for path in Path().iterdir()] == [Path(config).name]


def test_each_combination_of_a_sweep_is_checked_and_a_warning_is_given_once(capsys):
    with pytest.raises(runner.InputError, match="Adafactor is not element-wise"):
        sweeps = ["--sweep=train.strategy=ddp,zero3", "--sweep=optimizer.name=AdamW,Adafactor"]
        submit("slurm.nodes=3", *sweeps)
    assert capsys.readouterr().err.count("will be idle") == 1


def test_the_job_does_not_inherit_what_deepspeed_was_told_here(monkeypatch):
    for name in ("LOCAL_RANK", "DS_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(runner.InputError, match="DeepSpeed rejects"):
        submit("train.deepspeed={zero_optimization: {bucket: 1}}")
    assert not os.environ.keys() & {"LOCAL_RANK", "DS_ACCELERATOR"}
