"""The final weights on disk."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import runner
from runner.checkpoint import tensor_files
from runner.checkpoint.weight_files import save_weights
from runner.runtime.own_files import publishing
from tests.support import toys
from tests.support.runs import assert_close


def test_large_weights_are_sharded_with_an_index(tmp_path):
    tensors = {f"w{index}": torch.randn(100) for index in range(5)}
    for shard_bytes in (10**6, 900):  # the shards take the one file's place
        with publishing(tmp_path) as staging:
            save_weights(tensors.items(), staging, shard_bytes)
    index = json.loads(Path("model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == sorted(set(index.values()))
    assert len(set(index.values())) == 3
    assert_close({name: load_file(file)[name] for name, file in index.items()}, tensors, 0)


def test_a_file_is_not_opened_again_for_each_of_its_tensors(monkeypatch):
    """Each opening parses the whole header, which made a resume quadratic in the number of tensors."""
    task = toys.supervised()
    task.extra = torch.nn.ParameterList(torch.ones(2) for _ in range(500))
    runner.fit(toys.noisy(), task=task, callbacks=[toys.interrupt_at(1)])
    opened, real = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *arguments: opened.append(1) or real(*arguments))
    still_mapped = runner.on(
        "before_step",
        lambda run: opened.extend([1] * 99 * (f"{run.run_dir}/checkpoints" in Path("/proc/self/maps").read_text())),
    )
    runner.fit(toys.noisy(), task=task, callbacks=[still_mapped, toys.interrupt_at(2)])
    assert len(opened) < 10
