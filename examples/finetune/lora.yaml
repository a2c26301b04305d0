extends: distilgpt2.yaml
task:
  lora: {r: 8, lora_alpha: 32, target_modules: [c_attn, c_fc], fan_in_fan_out: true}
optimizer: {lr: 2e-3, no_decay: []}
