# It learns from its own answers to give the time alone.
task:
  _target_: runner.hf.GRPO
  model: runs/3-pairs/export
  reward: {_target_: clock.reward, _partial_: true}
  generate: {max_new_tokens: 24}
data:
  train: &questions {_target_: runner.datasets.Records, path: examples/clock/questions.jsonl}
  val: *questions
  batch_size: 8
  micro_batch_size: 4
train: {steps: 30, clip_grad_norm: 1.0, exact: true}
log: {every_steps: 5}
optimizer: {lr: 2e-4}
schedule: {name: constant}
