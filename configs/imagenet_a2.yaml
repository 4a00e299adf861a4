# After A2 in "ResNet strikes back" (Wightman et al., 2021), without its repeated augmentation.
# Global batch: 2048. Where that does not fit, raise trainer.accumulate_grad_batches.
pretrained: false
model_options: {drop_path_rate: 0.05}
data:
  batch_size: 2048
  augmentation: {min_crop: 0.08, randaugment: rand-m7-mstd0.5-inc1, sizes: [1.0]}
recipe:
  optimizer: lamb
  lr: 5.0e-3
  relative_conv_lr: null
  weight_decay: 0.02
  schedule: cosine
  warmup: 0.0167 # 5 epochs
  loss: bce
  label_smoothing: 0.0
  mixup: 0.1
  cutmix: 1.0
trainer:
  max_epochs: 300
