# What `zoo finetune --fast` runs: fewer epochs, smaller images, no validation until the end.
# Global batch: 32.
auto_epochs: 3
auto_steps: 50
data:
  batch_size: 32
  augmentation:
    sizes: [0.57, 0.71, 0.86]
recipe:
  optimizer: muon
  optimizer_args: {momentum: 0.8, nesterov: true, ns_steps: 3}
  lr: 1.0e-3
  conv_lr_ratio: 32
  head_lr_ratio: 3
  freeze_norm: auto
trainer:
  limit_val_batches: 0
