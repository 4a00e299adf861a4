# Trains a graft's attention, normalization layers and head on ImageNet. The convolutions stay the parent's, and
# the loss and augmentation are of the kind that it was trained with. Global batch: 512.
data:
  batch_size: 512
  augmentation: {min_crop: 0.08, randaugment: rand-m7-mstd0.5-inc1, sizes: [1.0]}
recipe:
  mode: attention
  lr: 5.0e-4
  weight_decay: 0.01
  schedule: cosine
  warmup: 0.05
  loss: bce
  label_smoothing: 0.0
  mixup: 0.1
  cutmix: 1.0
trainer:
  max_epochs: 20
