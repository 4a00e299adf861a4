"""Import of third-party checkpoints: timm, torchvision, pytorchcv and the papers' reference implementations."""
