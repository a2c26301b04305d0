# The same model as gpt, with the optimizer's state and the gradients sharded by DeepSpeed.
extends: gpt
train:
  strategy: zero2
