"""The `Classifier` LightningModule: loading, inference, optimization, grafting and checkpoint conversion."""
