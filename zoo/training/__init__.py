"""The training pipeline behind `zoo finetune` and `zoo train`."""
