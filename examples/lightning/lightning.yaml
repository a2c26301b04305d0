task:
  _target_: runner.tasks.Lightning
  module: {_target_: lit_digits.Classifier, width: 128, lr: 1e-2}
  datamodule: {_target_: lit_digits.Digits}
data: {micro_batch_size: 32}
train: {epochs: 10, exact: true}
eval: {monitor: val_acc, mode: max}
