task:
  _target_: dpo.Dpo
  model: &model HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, target_modules: [q_proj, v_proj]}
data:
  train: {_target_: dpo.preferences, split: train}
  val: {_target_: dpo.preferences, split: val}
  collate: {_target_: dpo.Pairs, tokenizer: *model}
  batch_size: 4
  micro_batch_size: 2
train: {steps: 12, clip_grad_norm: 1.0, exact: true}
optimizer: {lr: 1e-3}
schedule: {name: linear, warmup: 2}
checkpoint: {keep: 1}
