"""Shared utilities: errors, file I/O, logging, concurrency, distributed runs and hardware detection."""
