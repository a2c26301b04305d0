import_paths: [examples/digits]  # from the checkout's top folder
task:
  _target_: distillation.Distil
  teacher: {_target_: distillation.trained_teacher}
  model: {_target_: digits.mlp, width: 24}
  temperature: 3.0
data:
  train: {_target_: digits.split, name: train}
  val: {_target_: digits.split, name: val}
  test: {_target_: digits.split, name: test}
  batch_size: 64
  micro_batch_size: 32
train: {epochs: 30}
optimizer: {lr: 2e-2}
