"""Reduce garbage collection in each Python subprocess of a test, where it would take half of the time."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
