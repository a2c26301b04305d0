task:
  _target_: runner.tasks.Supervised
  model: {_target_: separation.Separator, filters: 48}
  loss: separation.loss
  metrics: {si_sdr_improvement: separation.improvement}
data:
  train: {_target_: separation.loader, count: 1024, shuffle: true}
  val: {_target_: separation.loader, count: 128, shuffle: false}
train: {epochs: 12, clip_grad_norm: 5.0}
optimizer: {name: Adam, lr: 5e-3}
schedule: {name: ReduceLROnPlateau, monitor: val/loss, factor: 0.5, patience: 1}
eval: {monitor: val/si_sdr_improvement, mode: max, patience: 4}
checkpoint: {keep: 1, keep_best: 3}
