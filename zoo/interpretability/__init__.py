"""Interpretability: Grad-CAM, attention gate values, and the `zoo.explain` report."""
