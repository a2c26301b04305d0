task: {_target_: contrastive.Halves, width: 256}
data:
  train: {_target_: contrastive.halves, split: train}
  val: {_target_: contrastive.halves, split: val}
  batch_size: 256        # each sample has 255 negatives, on any number of processes
  micro_batch_size: 64
  drop_last: true
train: {epochs: 30, exact: true}
optimizer: {lr: 1e-2}
