# GPT-2 small's size and batch, for GPUs. It reads the same few megabytes as gpt, which is enough to measure a cluster.
# To learn from, give it GPT-2 tokens: docs/language.md shows how. Its vocabulary has room for them.
extends: gpt
task:
  model: {context: &context 1024, width: 768, layers: 12, heads: 12, vocabulary: 50304}
data:
  train: {context: *context}
  val: {context: *context}
  batch_size: 512
  micro_batch_size: 16
  drop_last: true
  workers: 2
train:
  steps: 2000
  precision: bf16
  compile: true
optimizer:
  lr: 6e-4
  betas: [0.9, 0.95]
schedule:
  pct_start: 0.05
eval:
  every_steps: 250
slurm:
  gpus_per_node: 8
  time: 4:00:00
