"""Lightning callbacks that a training run attaches to its Trainer."""
