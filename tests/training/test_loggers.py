"""Every Lightning logger receives the run's hyperparameters and final metrics."""

import csv

import pytest
import yaml
from lightning.pytorch.loggers import MLFlowLogger
from support import read_metrics, run_tiny_finetune


def test_default_logger_receives_hyperparameters_and_final_metrics(shapes_directory, tmp_path):
    run_tiny_finetune(shapes_directory, tmp_path, lr=0.003)
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())
    logged = yaml.safe_load((tmp_path / "logs/version_0/hparams.yaml").read_text())
    assert logged == {"architecture": "dca_se_test_resnet", **settings} and logged["recipe"]["lr"] == 0.003
    *_, last_row = csv.DictReader((tmp_path / "logs/version_0/metrics.csv").read_text().splitlines())
    assert float(last_row["final_val_top1"]) == read_metrics(tmp_path)["top1"]


@pytest.mark.slow
def test_mlflow_records_a_run_without_credentials_and_accepts_its_extension(shapes_directory, tmp_path, capsys):
    mlflow = pytest.importorskip("mlflow")
    uri, out = f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "run"
    arguments = {"tracking_uri": uri, "artifact_location": str(tmp_path), "tags": {"api_key": "test-credential"}}
    logger = {"class_path": "lightning.pytorch.loggers.MLFlowLogger", "init_args": arguments}
    run_tiny_finetune(shapes_directory, out, lr=0.003, trainer__logger=logger)
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    expected = {"architecture": "dca_se_test_resnet", "recipe/lr": "0.003", "data/batch_size": "8"}
    assert expected.items() <= run.data.params.items() and "test-credential" not in str(run.data.params)
    assert run.info.status == "FINISHED" and run.data.metrics["final_val_top1"] == read_metrics(out)["top1"]

    same_run = MLFlowLogger(tracking_uri=uri, run_id=run.info.run_id)
    run_tiny_finetune(shapes_directory, out, lr=0.003, epochs=2, resume=True, trainer__logger=same_run)
    assert "did not accept the run's settings" in capsys.readouterr().err
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "final_val_top1")] == [3, 6]
