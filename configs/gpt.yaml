# A byte-level GPT that trains in about two minutes on two CPU cores.
# For your own text, set data.train.path and data.val.path to the same file or folder.
task:
  _target_: runner.recipes.gpt.LanguageModel
  model: {_target_: runner.recipes.gpt.GPT, context: &context 64, width: 128, layers: 4, heads: 4}
data:
  train: {_target_: runner.recipes.gpt.corpus, split: train, context: *context}
  val: {_target_: runner.recipes.gpt.corpus, split: val, context: *context}
  batch_size: 32
  micro_batch_size: 16
train:
  steps: 500
  clip_grad_norm: 1.0
optimizer:
  name: AdamW
  lr: 4e-3
  weight_decay: 0.1
  no_decay: ["*norm*"]
eval:
  every_steps: 250
