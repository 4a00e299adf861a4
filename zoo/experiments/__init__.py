"""Experiments that span several models or runs: `zoo.benchmark` and `zoo.compare`."""
