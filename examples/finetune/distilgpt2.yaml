task: {_target_: runner.hf.CausalLM, model: &model distilbert/distilgpt2}
data:
  train: &text {_target_: finetune.language_reference, split: train, tokenizer: *model, length: 64}
  val: {<<: *text, split: val}
  batch_size: 8
  micro_batch_size: 4
  limit_val: 4
train: {steps: 30, clip_grad_norm: 1.0}
optimizer: {lr: 1e-4, no_decay: [bias, "ln_*"]}
schedule: {name: linear, warmup: 3}
checkpoint: {keep: 1}
