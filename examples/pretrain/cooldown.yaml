# A branch that cools down from step 100 of pretrain.yaml, with more of the chats.
extends: pretrain.yaml
data:
  train:
    weights: {code: 40, prose: 40, chats: 20}
train:
  tokens: 307_200   # 150 steps
  resume: runs/pretrain/checkpoints/step-00000100
  allow_changes: [data.train.weights]
