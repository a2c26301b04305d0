# A small Llama learns from sentences how times are said. Export each stage, since the next one starts from that.
task:
  _target_: runner.hf.CausalLM
  model:
    _target_: transformers.LlamaForCausalLM
    config:
      _target_: transformers.LlamaConfig
      vocab_size: 49152
      hidden_size: 64
      intermediate_size: 192
      num_hidden_layers: 2
      num_attention_heads: 4
      tie_word_embeddings: true
      max_position_embeddings: 256
data:
  train:
    _target_: runner.datasets.Text
    path: examples/clock/text.jsonl
    length: 33
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  batch_schedule: [{batch_size: 4, until_step: 40}, {batch_size: 8, until_tokens: 15000}]
  batch_size: 16
  micro_batch_size: 4
train: {tokens: 50000, clip_grad_norm: 1.0, exact: true}
optimizer: {lr: 5e-3}
schedule: {name: wsd, warmup: 10, decay: 30}
