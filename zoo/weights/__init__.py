"""Saving, loading, downloading and publishing of model weights, and import of third-party checkpoints."""
