# Then: lockstep predict runs/stages --output digits.csv
task:
  _target_: runner.tasks.Supervised
  model: {_target_: staged.Net, backbone: microsoft/resnet-50, classes: 10}
  metrics: [accuracy]
  classes: [zero, one, two, three, four, five, six, seven, eight, nine]
data:
  train: {_target_: staged.digits, split: train}
  val: {_target_: staged.digits, split: val}
  predict: {_target_: staged.digits, split: unlabelled}
  batch_size: 32
  micro_batch_size: 16
train:
  epochs: 3
  exact: true
  freeze:
    - {params: [embedder, stages.0, stages.1]}   # for good
    - {params: backbone, until_epoch: 1}         # the head learns alone at first
    - {params: normalization}                    # 16 small images are too few for new statistics
optimizer:
  lr: 3e-3
  groups: [{params: backbone, lr: 6e-4}]
  layer_rates: {decay: 0.5, layers: ["stages.*"]}
schedule: {name: cosine, warmup: 5}
eval: {monitor: val/accuracy, mode: max}
checkpoint: {keep: 1}
