"""The final weights on disk."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from runner.checkpoint.weight_files import save_weights
from tests.support.runs import assert_close


def test_large_weights_are_sharded_with_an_index(tmp_path):
    tensors = {f"w{index}": torch.randn(100) for index in range(5)}
    save_weights(tensors.items(), tmp_path)
    save_weights(tensors.items(), tmp_path, shard_bytes=900)
    index = json.loads(Path("model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == sorted(set(index.values()))
    assert len(set(index.values())) == 3
    assert_close({name: load_file(file)[name] for name, file in index.items()}, tensors, 0)
