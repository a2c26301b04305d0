task:
  _target_: runner.tasks.Supervised
  model: {_target_: digits.mlp, width: 128, dropout: 0.2}
  metrics:
    accuracy: accuracy
    f1: {_target_: torchmetrics.F1Score, task: multiclass, num_classes: 10, average: macro}
data:
  train: {_target_: digits.split, name: train}
  val: {_target_: digits.split, name: val}
  test: {_target_: digits.split, name: test}
  batch_size: 64
  micro_batch_size: 32
train: {epochs: 30}
optimizer: {name: AdamW, lr: 1e-2, weight_decay: 0.1, no_decay: [bias]}
schedule: {name: cosine, warmup: 0.1}
