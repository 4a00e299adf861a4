# resnet20 on 32 px images from random weights: Muon, and 32 epochs at 16, 24 and 32 px. Tuned at 16 epochs or fewer on
# the plain network, with a tenth of CIFAR-100's training images for validation. Global batch: 128.
pretrained: false
model_options: {zero_init_last: false}
calibrate: false
data:
  batch_size: 128
  val_fraction: 0.0 # All of train/ trains, and test/ is evaluated at the end.
  check: false
  augmentation:
    min_crop: 1.0
    shift: 0.0625
    sizes: [0.5, 0.75, 0.75, 1.0]
    min_side: 16
recipe:
  optimizer: muon
  optimizer_args: {momentum: 0.9, nesterov: true, ns_steps: 3}
  lr: 0.01
  relative_conv_lr: null
  weight_decay: 0.1
  schedule: linear
  warmup: 0.04
  label_smoothing: 0.0
trainer:
  max_epochs: 32
