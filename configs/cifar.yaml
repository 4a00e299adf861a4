# The usual recipe for 32 px images from random weights: a stem that keeps the resolution,
# shifts of up to 4 px, horizontal flips, and 200 epochs of SGD. Global batch: 128.
pretrained: false
model_options: {small_stem: true, zero_init_last: false}
image_size: 32
resize: squash
data:
  batch_size: 128
  val_fraction: 0.0 # All of train/ trains, and test/ is evaluated at the end.
  augmentation:
    min_crop: 1.0
    shift: 0.125
recipe:
  optimizer: nesterov
  lr: 0.1
  relative_conv_lr: null
  weight_decay: 5.0e-4
  decay_norms: true
  schedule: cosine
  warmup: 0.01
  label_smoothing: 0.0
trainer:
  max_epochs: 200
