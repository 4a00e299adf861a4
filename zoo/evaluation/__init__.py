"""Evaluation on labeled images: split selection, inference, calibration, cross-validation and the HTML report."""
