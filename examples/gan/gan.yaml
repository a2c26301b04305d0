import_paths: [examples/digits]  # from the checkout's top folder
task: {_target_: gan.Gan, width: 128}
data:
  train: {_target_: digits.split, name: train}
  val: {_target_: digits.split, name: val}
  batch_size: 64
  micro_batch_size: 32
train: {steps: 3000, clip_grad_norm: 5.0, ema_decay: 0.99}
optimizers:
  critic: {name: Adam, lr: 2e-3, betas: [0.5, 0.99], params: critic}
  generator: {name: Adam, lr: 1e-3, betas: [0.5, 0.99], params: generator}
schedule: {name: constant}
eval: {every_steps: 500}
