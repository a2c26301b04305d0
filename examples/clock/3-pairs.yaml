# It learns to prefer the 24-hour clock.
task: {_target_: runner.hf.DPO, model: &model runs/2-chat/export, beta: 0.5}
data:
  train: &pairs {_target_: runner.hf.Pairs, path: examples/clock/pairs.jsonl, tokenizer: *model, holdout: 0.15, split: train}
  val: {<<: *pairs, split: val}
  batch_size: 8
  micro_batch_size: 4
train: {epochs: 1, clip_grad_norm: 1.0, exact: true}
optimizer: {lr: 1e-4}
schedule: {name: linear}
