task: {_target_: runner.hf.Classifier, model: &model distilbert/distilbert-base-uncased, num_labels: 4}
data:
  train: {_target_: finetune.docstrings, split: train}
  val: {_target_: finetune.docstrings, split: val}
  collate:
    _target_: runner.hf.Collator
    tokenizer: *model
    label: package
    classes: [asyncio, email, logging, unittest]
    max_length: 32
  batch_size: 16
  micro_batch_size: 8
train: {steps: 50, clip_grad_norm: 1.0}
optimizer: {lr: 1e-4}
schedule: {name: linear, warmup: 0.1}
checkpoint: {keep: 1}
