"""Detection and reporting of models that are no better than a trivial baseline, or not finite."""

import math

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from support import read_metrics, run_finetune

import zoo


def test_collapsed_run_is_reported_and_not_pushed(shapes_directory, tmp_path, hub_server, run_cli, capsys):
    model = zoo.load("se_resnet18", pretrained=False, image_size=32)
    zero_head = LambdaCallback(on_train_batch_end=lambda _, module, *__: module.net.fc.weight.data.zero_())
    out, reason = tmp_path / "run", "no better than predicting the majority class (33.3%)"
    run_finetune(shapes_directory, out, model=model, push_to_hub="me/mine", trainer__callbacks=[zero_head])
    messages = capsys.readouterr().err
    assert reason in messages and "not pushed" in messages and not hub_server.repos
    assert reason in read_metrics(out)["failure"]
    assert all(reason in (out / name).read_text() for name in ("README.md", "report.html"))
    assert reason in run_cli("evaluate", shapes_directory, "--model", out)[2]


def test_non_finite_weights_are_reported(model, shapes_directory, tmp_path, capsys):
    model.net.conv1.weight.data[0, 0, 0, 0] = math.nan
    model.save_pretrained(tmp_path)
    assert "failed: its weights are not finite" in (tmp_path / "README.md").read_text()
    metrics = zoo.evaluate(shapes_directory, tmp_path, report=tmp_path / "report.html")
    assert "not finite" in metrics["failure"] and metrics["correct"] == 0
    assert "its weights are not finite" in capsys.readouterr().err
    with pytest.raises(zoo.ZooError, match="not finite"):
        model.predict(shapes_directory / "circle" / "000.png")
