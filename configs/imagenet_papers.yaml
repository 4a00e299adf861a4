# The ImageNet recipe of the CBAM, Triplet and DCANet papers. Global batch: 256.
pretrained: false
model_options: {zero_init_last: false}
crop_pct: 0.875 # Resized to 256, and cropped to 224.
interpolation: bilinear
data:
  batch_size: 256
  augmentation: {min_crop: 0.08, sizes: [1.0]}
recipe:
  optimizer: momentum
  lr: 0.1
  relative_conv_lr: null
  weight_decay: 1.0e-4
  decay_norms: true
  schedule: step
  warmup: 0.0
  label_smoothing: 0.0
trainer:
  max_epochs: 100
