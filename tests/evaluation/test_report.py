"""The content of the HTML evaluation report."""

import re

import torch

import zoo


def test_confusion_matrix_has_targets_as_rows_and_predictions_as_columns(model, shapes_directory, tmp_path):
    with torch.no_grad():  # Always predict "square".
        model.net.fc.weight.zero_()
        model.net.fc.bias.copy_(torch.tensor([0.0, 1.0, 0.0]))
    zoo.evaluate(shapes_directory, model, report=tmp_path / "report.html")
    cells = re.findall(r'<td title="(\w+) predicted as (\w+)"[^>]*>(\d+)<', (tmp_path / "report.html").read_text())
    assert cells == [(label, "square", "10") for label in ("circle", "square", "triangle")]
