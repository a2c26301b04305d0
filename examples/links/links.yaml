task:
  _target_: runner.tasks.WholeGraph
  model: {_target_: links.Autoencoder, width: 32}
  metrics:
    auc: {_target_: links.Auc}
data:
  train: {_target_: links.pairs, split: train}
  val: {_target_: links.pairs, split: val}
  test: {_target_: links.pairs, split: test}
  batch_size: 512
  micro_batch_size: 256
train: {epochs: 30}
optimizer: {lr: 1e-2}
eval: {monitor: val/auc, mode: max}
