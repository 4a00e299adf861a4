"""Distillation: training a model on a teacher's outputs for labeled and unlabeled images."""
