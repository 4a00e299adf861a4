"""The command line: imports, help, errors, and the list, predict, evaluate and demo commands."""

import csv
import json
import re
import runpy
import shutil

import pytest
import torch
from support import ROOT, run_python

import zoo
from zoo.cli import COMMANDS
from zoo.cli.parser import add_json_flag, call_command

EPS = torch.finfo(torch.float32).eps


@pytest.fixture
def model_directory(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_predict_imports_no_training_dependencies(shapes_directory):
    code = "import sys, zoo.cli; zoo.cli.main(sys.argv[1:]); print(*sys.modules)"
    image = next(shapes_directory.glob("*/*.png"))
    process = run_python("-c", code, "predict", image, "--model=resnet18")
    *output_lines, modules = process.stdout.splitlines()
    assert len(output_lines) == 6 and "leaked" not in process.stderr
    assert not {"lightning", "torchmetrics", "scipy", "matplotlib"} & set(modules.split())


def test_help_and_list_import_no_torch():
    program = "import sys; from zoo.cli import main; main(['train', '-h']); main(['list']);print(*sys.modules)"
    out = run_python("-c", program).stdout
    assert "torch" not in out.splitlines()[-1].split()
    assert "dca_se_resnet50.graft_a1_in1k" in out and "neutral: computes what the plain" in out


def test_list_filters_by_pattern_and_trained(run_cli):
    assert len(zoo.list_models("dca_*_resnet18")) == 6
    rows = [json.loads(line) for line in run_cli("list", "SE_resnet50", "--json")[1].splitlines()]
    assert [row["attention"] for row in rows] == ["neutral", *["trained"] * 8]
    trained = [json.loads(line) for line in run_cli("list", "--trained", "--json")[1].splitlines()]
    assert [row["name"] for row in trained] == zoo.list_models(trained=True)
    assert {row["attention"] for row in trained} == {"trained"}


def parse_help(text):
    """Return the words and the ordered defaults, since the layout differs between versions of argparse."""
    return set(re.findall(r"\w+", text)), re.findall(r"default:([^)]*)", "".join(text.split()))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_matches_current_options_and_defaults(command, run_cli):
    code, out, _ = run_cli(command, "--help")
    assert code == 0 and f"usage: zoo {command}" in out
    current = runpy.run_path(str(ROOT / "scripts" / "write_help.py"))["render_help"](command)
    assert parse_help(out) == parse_help(current), "Run scripts/write_help.py"


def test_train_help_refers_to_print_config_for_trainer_options(run_cli):
    out = run_cli("train", "--help")[1]
    assert "`zoo train --print_config`" in out and "--trainer.num_nodes" not in out
    code, out, _ = run_cli("train", "--print_config")
    assert code == 0 and "num_nodes: 1" in out


def test_json_flag_is_documented_when_args_is_not_the_last_section(capsys):
    def count_images(data: str):
        """Count images.

        Args:
            data: A directory.

        Returns:
            The count.
        """

    with pytest.raises(SystemExit):
        call_command("count", add_json_flag(count_images)(lambda data, json: None), ["--help"])
    assert "Print one JSON object." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predct"], "Did you mean predict"),
        (["list", "vit"], "No model matches"),
        (["predict", "a.jpg", "--model", "se_resnett50"], "Did you mean se_resnet50"),
        (["predict", "a.jpg", "--top-k", "many"], "top"),
        (["evaluate", "nowhere", "--model", "resnet18"], "no directory or file nowhere"),
        (["evaluate", "."], "model"),
        (["predict", "a.jpg", "--device", "gpu0"], "no device 'gpu0'"),
        (["evaluate", ".", "--model", "resnet18", "--device", "cuda:9"], "has no cuda:9"),
        (["finetune", "nowhere", "--mode", "all"], "mode"),
        (["convert", "nothing.pth", "--out", "x"], "no file nothing.pth"),
    ],
)
def test_invalid_arguments_print_one_error(arguments, message, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, stderr = run_cli(*arguments)
    assert (code, out) == (1, "") and stderr.startswith("zoo: ") and message in stderr


def test_predict_continues_after_unreadable_files(model_directory, model, shapes_directory, tmp_path, run_cli):
    directory = shutil.copytree(shapes_directory / "circle", tmp_path / "photos [1]")
    (directory / "000 broken.jpg").write_text("oops")
    paths = (directory, shapes_directory / "squ*" / "00[12].png", "missing.jpg")
    code, out, stderr = run_cli("predict", *paths, "--model", model_directory, "--json", "--top-k=2", "--device=cpu")
    rows = [json.loads(line) for line in out.splitlines()]
    assert code == 1 and "000 broken.jpg" in stderr and "missing.jpg" in stderr
    assert len(rows) == 12
    expected = model.predict([row["path"] for row in rows], top_k=2)
    for row, predictions in zip(rows, expected, strict=True):
        assert [p["label"] for p in row["predictions"]] == [label for label, _ in predictions]
        assert row["predictions"][0]["probability"] == pytest.approx(predictions[0].probability, abs=512 * EPS)


def test_predict_csv_escapes_spreadsheet_formulas(model, shapes_directory, tmp_path, run_cli):
    model.labels = ["=1+1", "@sum", 'a,"b"']
    model.save_pretrained(tmp_path / "model")
    command = ("predict", shapes_directory / "circle", "--model", tmp_path / "model", "--csv", tmp_path / "out.csv")
    assert run_cli(*command)[0] == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert len(rows) == 10
    assert {rows[0][name] for name in ("label", "label_2", "label_3")} == {"'=1+1", "'@sum", 'a,"b"'}
    assert "--overwrite" in run_cli(*command)[2]


def test_predict_preserves_training_modes(model, shapes_directory):
    model.train()
    model.net.layer1.eval()
    first, second = (model.predict(str(shapes_directory / "circle" / "000.png")) for _ in range(2))
    assert first == second and sum(p for _, p in first[0]) == pytest.approx(1, abs=8 * EPS)
    assert model.net.layer2.training and not model.net.layer1.training


def test_evaluate_agrees_with_predict_and_writes_a_report(model_directory, model, shapes_directory, tmp_path, run_cli):
    paths = sorted(shapes_directory.glob("*/*.png"))
    predicted = [predictions[0].label for predictions in model.predict(paths)]
    correct = [label for label, path in zip(predicted, paths, strict=True) if label == path.parent.name]
    _, out, _ = run_cli(
        "evaluate",
        shapes_directory,
        "--model",
        model_directory,
        "--json",
        "--report",
        tmp_path / "r.html",
        "--device=cpu",
    )
    metrics = json.loads(out)
    assert (metrics["correct"], metrics["samples"]) == (len(correct), 30)
    for label, row in metrics["per_class"].items():  # Percentages are rounded to two decimals.
        assert row["recall"] == pytest.approx(10 * correct.count(label), abs=0.01)
        assert row["precision"] == pytest.approx(100 * correct.count(label) / max(predicted.count(label), 1), abs=0.01)
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") == min(30 - len(correct), 24)


@pytest.mark.slow
def test_demo_predicts_and_fine_tunes(run_cli):
    code, out, _ = run_cli("demo")
    assert code == 0 and "bow tie" in out
    assert float(out.split("new drawings: ")[1].split("%")[0]) > 85
