"""A config file as a person would write it."""

from pathlib import Path

from runner.config.load import load_config

CLEAN = """\
task: {_target_: torch.nn.LayerNorm, normalized_shape: 4, eps: 0.001}
data:
  train: {_target_: tests.support.toys.points, count: 8}
  val: {_target_: tests.support.toys.points, count: 8, seed: 1}
  shuffle: false
train:
  steps: 10000
  precision: bf16
optimizer:
  lr: 0.001
"""


def load(content, *overrides, check=None):
    Path("my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("my.yaml", overrides, check)
