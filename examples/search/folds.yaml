vars: {fold: 0}
task:
  _target_: runner.tasks.Supervised
  model: {_target_: folds.classifier, width: 64}
  metrics: {accuracy: accuracy}
data:
  train: {_target_: folds.digits, fold: "${vars.fold}", held_out: false}
  val: {_target_: folds.digits, fold: "${vars.fold}", held_out: true}
  batch_size: 64
train: {epochs: 5}
optimizer: {lr: 1e-2}
log: {every_steps: 50, wandb: {mode: disabled}}
