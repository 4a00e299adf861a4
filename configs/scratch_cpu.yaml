# From random weights on small images, in minutes on a CPU. Global batch: 32.
pretrained: false
image_size: 64
data:
  batch_size: 32
  augmentation: {sizes: [1.0]}
recipe:
  lr: 1.0e-3
  relative_conv_lr: null
  schedule: cosine
trainer:
  max_epochs: 15
