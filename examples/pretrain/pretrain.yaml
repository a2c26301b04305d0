task:
  _target_: runner.hf.CausalLM
  model:
    _target_: transformers.LlamaForCausalLM
    config:
      _target_: transformers.LlamaConfig
      vocab_size: 256   # the tokens are bytes
      hidden_size: 96
      intermediate_size: 256
      num_hidden_layers: 3
      num_attention_heads: 4
data:
  train:
    _target_: runner.datasets.Mixture
    sources:
      code: &code
        _target_: runner.datasets.Text
        path: {_target_: sysconfig.get_path, name: stdlib}
        pattern: asyncio/*.py
        length: 129
        split: train
      prose: &prose {<<: *code, pattern: pydoc_data/topics.py}
      chats: &chats {<<: *code, path: examples/chat, pattern: "*.jsonl", field: null}
    weights: {code: 60, prose: 38, chats: 2}
  val:
    code: {<<: *code, split: val}
    prose: {<<: *prose, split: val}
    chats: {<<: *chats, split: val}
  batch_size: 16
  micro_batch_size: 8
train: {tokens: 600_000, clip_grad_norm: 1.0, exact: true}
optimizer: {lr: 3e-3, no_decay: ["*norm*"]}
schedule: {name: wsd, warmup: 20, decay: 50}
checkpoint: {every_steps: 100, keep_every_steps: 100}
