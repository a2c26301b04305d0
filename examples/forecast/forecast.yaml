task:
  _target_: runner.tasks.ModelLoss
  model: {_target_: forecast.Forecaster, width: 32}
data:
  train: {_target_: forecast.RandomWindows}
  val: {_target_: forecast.held_out}
  batch_size: 64
  micro_batch_size: 32
train: {epochs: 8, steps_per_epoch: 50, clip_grad_norm: 1.0}
optimizer: {lr: 5e-3, weight_decay: 0.1}
