task:
  _target_: runner.hf.CausalLM
  model: &model HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
  generate: {max_new_tokens: 16, metrics: [exact_match], samples: 2}
data:
  train:
    <<: &chats {_target_: runner.hf.Chat, path: examples/chat/bookings.jsonl, tokenizer: *model, max_length: 384}
    split: train
    pack: true
  val: {<<: *chats, split: val}
  batch_size: 2
  micro_batch_size: 1
train: {steps: 30, clip_grad_norm: 1.0, exact: true}
optimizer: {lr: 2e-3}
schedule: {name: linear, warmup: 3}
eval: {monitor: val/exact_match, mode: max}
checkpoint: {keep: 1}
