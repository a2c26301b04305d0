# It learns to answer: on either clock, and with or without a few words before the time.
task:
  _target_: runner.hf.CausalLM
  model: &model runs/1-text/export
  generate: {max_new_tokens: 24}
data:
  train: &chats
    _target_: runner.hf.Chat
    path: examples/clock/chats.jsonl
    tokenizer: *model
    template: >-
      {% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt
      %}<|im_start|>assistant: {% endif %}
    split: train
  val: {<<: *chats, split: val}
  batch_size: 16
  micro_batch_size: 8
train: {epochs: 20, clip_grad_norm: 1.0, exact: true}
eval: {every_steps: 80}
optimizer: {lr: 3e-3}
schedule: {name: linear, warmup: 10}
