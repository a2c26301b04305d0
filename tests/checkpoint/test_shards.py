"""Checkpoints that every rank writes a part of."""

import json
import os
import resource
import signal
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint, Contents
from runner.checkpoint.shards import Cut, Shard, fill
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import assert_close, assert_same_run, history, saved_steps, weights, written

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
SHAPES = st.lists(st.integers(0, 7), max_size=3)


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 3), st.lists(st.tuples(SHAPES, DTYPES, st.integers(0, 9))), st.data())
def test_any_range_comes_back_from_any_cut(group_size, groups, kinds, data):
    ranks, generator = group_size * groups, torch.Generator().manual_seed(0)
    tensors = {
        f"t{n}": (9 * torch.randn(shape, generator=generator)).to(dtype) for n, (shape, dtype, _) in enumerate(kinds)
    }
    cuts = [
        Cut(-(-(each.numel() + offset) // group_size), offset)
        for each, (*_, offset) in zip(tensors.values(), kinds, strict=True)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), {}
        for rank in range(ranks):
            entries = [
                (key, Shard(each.view(-1)[cut.part(rank % group_size, each.numel())], each.shape, cut, group_size))
                for (key, each), cut in zip(tensors.items(), cuts, strict=True)
            ]
            files |= Contents(entries, rank, ranks, file_bytes=100, share_copies=True).write(folder)
        manifest.write(folder, 1, files)
        shares = [manifest.share_of(files, rank, ranks) for rank in range(ranks)]
        assert sorted(name for share in shares for name in share) == sorted(files)
        checkpoint = Checkpoint(folder)
        assert_close(checkpoint, tensors, 0)
        for key, each in tensors.items():
            start = data.draw(st.integers(0, each.numel()))
            expected = each.view(-1)[start : start + data.draw(st.integers(0, 20))]
            assert torch.equal(fill(torch.empty_like(expected), checkpoint.unread[key], start), expected)


def layers():
    return nn.Sequential(*(nn.Linear(250, 250) for _ in range(8)))  # 8 MB of state with its average


def samples():
    return TensorDataset(*torch.randn(2, 12, 250, generator=torch.Generator().manual_seed(0)))


def wide(strategy, **checkpoint):
    return toys.bare(
        task={"_target_": "runner.tasks.Supervised", "model": {"_target_": f"{__name__}.layers"}, "loss": "mse"},
        data={"train": {"_target_": f"{__name__}.samples"}, "batch_size": 6, "micro_batch_size": 2},
        train={"steps": 4, "strategy": strategy, "ema_decay": 0.5},
        checkpoint={"shard_mb": 1, "keep_best": 0, **checkpoint},
    )


def bytes_read():
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["rchar"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero3", "fsdp"])
def test_each_rank_writes_its_share_in_the_background_and_another_layout_reads_it(on, fit_on, strategy):
    config = wide(strategy, every_steps=2)

    def fit_while_the_save_waits():
        trained, write, seen = threading.Event(), Contents.write, []
        note = runner.on("after_step", lambda run: (seen.append(saved_steps(run.run_dir)), trained.set()), once=3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Contents, "write", lambda *given: trained.wait(60) and write(*given))
            runner.fit(config, callbacks=[note])
        return seen

    assert on(3, fit_while_the_save_waits) == [[[]]] * 3
    folder, sizes = Path("runs/run/checkpoints/step-00000002"), Counter()
    for path in folder.iterdir():
        sizes[int(path.name.split("-")[1]) if path.name.startswith("rank-") else 0] += path.stat().st_size
    assert len(sizes) == 3 and max(sizes.values()) < 1.2 * sizes.total() / 3
    assert max(path.stat().st_size for path in folder.iterdir()) < 3 * 2**20
    branch = fit_on(2, config, "name=branch", f"train.resume={folder}", "train.strategy=fsdp")
    assert_close(weights(branch.run_dir), weights("runs/run"))
    assert_close(runner.load_task(branch.run_dir).state_dict(), runner.load_task("runs/run").state_dict())


def test_the_index_is_enough_to_read_a_tensor_with_safetensors_alone(fit_on):
    """As docs/checkpoints.md describes it."""
    folder = fit_on(3, wide("zero2"), "train.ema_decay=null").run_dir / "checkpoints/step-00000004"
    index, ours = json.loads((folder / "shards.json").read_text()), Checkpoint(folder)
    assert len(index) == 3 * 16
    for name, each in index.items():
        first, last = ((each["offset"] + at) // each["width"] for at in (0, torch.Size(each["shape"]).numel() - 1))
        paths = [folder / f"rank-{rank:05}-{each['file']:05}.safetensors" for rank in range(first, last + 1)]
        assert torch.equal(torch.cat([load_file(path)[name] for path in paths]).view(each["shape"]), ours[name])


def test_a_small_ddp_run_has_three_files(fit_on):
    folder = fit_on(2, toys.noisy()).run_dir / "checkpoints/step-00000012"
    assert sorted(path.name for path in folder.iterdir()) == [
        "manifest.json",
        "tensors-00001.safetensors",
        "values.json",
    ]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads Linux's account of input")
def test_a_rank_reads_and_checksums_only_its_part(on, fit_on):
    config = wide("fsdp") | {"train": {"steps": 4, "strategy": "fsdp", "device": "cpu"}}
    fit_on(3, config, "name=warm")  # so that all imports are done
    fit_on(2, config, callbacks=[toys.interrupt_at(2)])
    size = sum(path.stat().st_size for path in Path("runs/run/checkpoints/step-00000002").iterdir())

    def read_until_the_first_step():
        before, seen = bytes_read(), []
        runner.fit(config, callbacks=[runner.on("before_step", lambda _: seen.append(bytes_read() - before))])
        return seen[0]

    _, *others = on(3, read_until_the_first_step)  # rank zero also reads the project's source, for its digest
    assert all(0.5 * size < each < 0.8 * size for each in others), "a third to check, and a third to load"


def test_damage_in_any_ranks_share_is_found_by_all(fit_on, capsys):
    config = wide("fsdp", every_steps=1)
    fit_on(2, config, callbacks=[toys.interrupt_at(3)])
    last = max(Path("runs/run/checkpoints/step-00000003").glob("rank-00001-*"))
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    fit_on(2, config)
    assert f"step-00000003 is damaged: {last.name}" in capsys.readouterr().out
    assert history("runs/run", "start")[-1]["step"] == 2
    assert_same_run("runs/run", fit_on(2, config, "name=unbroken").run_dir)


def test_one_rank_with_a_full_disk_is_named_and_loses_nothing(on, capsys):
    def fit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits, seen = resource.getrlimit(resource.RLIMIT_FSIZE), []

        def after_step(run):
            most = 1000 if run.rank == 2 and run.step == 2 else limits[0]
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
            seen.append([path.name for path in run.run_dir.glob("checkpoints/*")])

        runner.fit(
            wide("fsdp", every_steps=1, keep=1, background=False), callbacks=[runner.on("after_step", after_step)]
        )
        return seen[2]

    assert on(3, fit)[0] == ["step-00000001"]
    assert "(on rank 2). Earlier checkpoints are whole" in capsys.readouterr().out
    assert saved_steps("runs/run") == [4]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_in_a_save_hangs_nobody(rank):
    config = written(
        wide("fsdp", every_steps=1) | {"callbacks": [{"_target_": f"{__name__}.DiesWriting", "rank": rank}]}
    )
    lockstep("run", config, "--processes=2", "--max-restarts=1")
    assert [line["step"] for line in history("runs/config", "start")] == [0, 1]
    assert saved_steps("runs/config") == [2, 3, 4] and not list(Path("runs/config/checkpoints").glob(".*"))


class DiesWriting(runner.Callback):
    def __init__(self, rank):
        self.rank = rank

    def before_save(self, run):
        if (run.step, run.rank) == (2, self.rank) and len(history(run.run_dir, "start")) == 1:
            Contents.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_milestones_are_saved_and_outlast_the_setting():
    config = toys.noisy(checkpoint={"keep": 1, "keep_best": 0, "keep_every_steps": 3})
    runner.fit(config, callbacks=[toys.interrupt_at(7)])
    assert saved_steps(runner.fit(config, overrides=["checkpoint.keep_every_steps=5"]).run_dir) == [3, 6, 10, 12]
