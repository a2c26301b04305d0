# yaml-language-server: $schema=config.schema.json
task: {_target_: project.Classify, width: 64}
data:
  train: {_target_: project.points, count: 4096, seed: 0}
  val: {_target_: project.points, count: 512, seed: 1}
  batch_size: 128
  micro_batch_size: 32  # what one forward call gets. Up to 128 / 32 processes can share the work
train:
  epochs: 5
  exact: true  # the same bits on any number of processes
optimizer:
  name: AdamW
  lr: 2e-2
slurm:
  gpus_per_node: 1
  time: 0:30:00
