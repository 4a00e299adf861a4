"""Deployment: optimized inference, int8 quantization and model export."""
