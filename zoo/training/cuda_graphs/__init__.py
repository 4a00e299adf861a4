"""CUDA graphs for training: `network` and `optimizer` capture the two parts of a step, and `callback` installs them."""
