"""Dataset reading, splitting, preprocessing, augmentation and loading. This package imports no network."""
