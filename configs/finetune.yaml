# What `zoo finetune` runs. Global batch: 32, which that command raises for large datasets.
auto_epochs: 5
auto_steps: 75
length_dependent: [lr, mixup, cutmix]
image_size: auto
resize: auto
warm_start: true
data:
  batch_size: 32
  augmentation:
    min_crop: auto
    flip: auto
    upside_down: auto
    turn: auto
    sizes: [0.57, 0.71, 0.86]
recipe:
  optimizer: muon
  optimizer_args: {momentum: 0.8, nesterov: true, ns_steps: 3}
  lr: 1.0e-3
  conv_lr_ratio: 35
  early_lr_ratio: 0.2
  head_lr_ratio: 3
  freeze_norm: backbone
