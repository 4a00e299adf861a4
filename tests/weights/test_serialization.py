"""Saving and loading of model directories."""

import json
import os
import resource
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from support import has_same_weights, run_tiny_finetune

import zoo
import zoo.models
from zoo.data.training_record import TrainingRecord


def edit_config(directory, edit):
    config = json.loads((directory / "config.json").read_text())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("variant", ["compiled", "compiled net", "channels last", "half"])
def test_compiled_or_cast_model_saves_as_contiguous_float32(model, variant, tmp_path):
    expected = {key: value.clone() for key, value in model.net.state_dict().items()}
    if variant == "compiled":
        model = torch.compile(model)
    elif variant == "compiled net":
        model.net = torch.compile(model.net)
    elif variant == "half":
        expected = {k: v.half().float() if v.is_floating_point() else v for k, v in expected.items()}
        model.half()
    else:
        model.to(memory_format=torch.channels_last)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(dict(zoo.load(tmp_path).net.state_dict()), expected, rtol=0, atol=0)
    (reference_file := tmp_path / "plain").touch()
    assert (tmp_path / "model.safetensors").stat().st_mode == reference_file.stat().st_mode


def test_save_keeps_unrelated_files_and_edited_card(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model.save_pretrained(tmp_path)
    model.labels = ["a", "b", "renamed"]
    model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "renamed" in card
    (tmp_path / "README.md").write_text(edited := card.replace("## Use", "My words.\n\n## Use"))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == edited
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"notes.txt", "README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize("small_stem", [True, False])
def test_plain_small_stem_model_loads_in_timm(small_stem, tmp_path):
    model = zoo.load("test_resnet", pretrained=False, num_classes=3, small_stem=small_stem)
    model.save_pretrained(tmp_path)
    images = torch.rand(2, 3, 32, 32)
    for loaded in (timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), zoo.load(tmp_path)):
        torch.testing.assert_close(loaded(images), model(images))
    assert loaded.spec.architecture == "test_resnet"


def test_save_does_not_overwrite_unrelated_config(model, tmp_path):
    (tmp_path / "config.json").write_text('{"port": 80}')
    with pytest.raises(zoo.ZooError, match="another directory"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"port": 80}'


def test_write_error_keeps_previous_model(model, tmp_path):
    model.save_pretrained(tmp_path)
    new_model = zoo.load("se_resnet18", pretrained=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            new_model.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert has_same_weights(zoo.load(tmp_path), model)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(
    ("rename_count", "expected_version"), [(0, "old"), (4, "old"), (5, "new"), (6, "new"), (7, "new")]
)
def test_save_is_atomic_under_sigkill(model, tmp_path, rename_count, expected_version):
    model.save_pretrained(tmp_path)
    new_model = zoo.load("se_resnet18", pretrained=False, labels=["x", "y"])
    if (child_pid := os.fork()) == 0:
        allowed_renames, rename = iter(range(rename_count)), os.replace

        def rename_or_kill(*paths):
            if next(allowed_renames, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            rename(*paths)

        try:
            os.replace = rename_or_kill
            new_model.save_pretrained(tmp_path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
    expected, loaded = {"old": model, "new": new_model}[expected_version], zoo.load(tmp_path)
    assert has_same_weights(loaded, expected) and loaded.labels == expected.labels
    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["zoo"].update(format_version=9), "format version 9"),
        (lambda config: config["zoo"].update(weights_sha256="0" * 64), "SHA-256"),
        (lambda config: config.update(architecture="se_resnet18"), r"unexpected: layer1\.1"),
        (lambda config: config["label_names"].pop(), "mismatched shape: fc.weight"),
        (lambda config: config.pop("pretrained_cfg"), "corrupt"),
        (lambda config: config["model_args"].update(act_layer="gelu"), "act_layer"),
    ],
)
def test_loading_is_strict(model, tmp_path, edit, message):
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, edit)
    for options in ({}, {"num_classes": 9}):
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load(tmp_path, **options)


def test_save_rejects_head_that_mismatches_labels(model, tmp_path):
    model.net.reset_classifier(8)
    with pytest.raises(zoo.ZooError, match=r"fc\.weight"):
        model.save_pretrained(tmp_path)


def test_training_record_of_other_weights_is_ignored(model, tmp_path):
    model.spec = replace(model.spec, trained_on=TrainingRecord(np.arange(3)))
    model.save_pretrained(tmp_path / "trained")
    assert len(zoo.load(tmp_path / "trained").spec.trained_on.trained) == 3
    zoo.load("resnet18", pretrained=False, num_classes=2).save_pretrained(tmp_path / "other")
    shutil.copytree(tmp_path / "other", tmp_path / "trained", dirs_exist_ok=True)
    assert not zoo.load(tmp_path / "trained").spec.trained_on


def test_saving_another_model_removes_the_results_of_the_run(shapes_directory, tmp_path):
    run_tiny_finetune(shapes_directory, tmp_path, mode="head")
    results, model = [tmp_path / "metrics.json", tmp_path / "report.html"], zoo.load(tmp_path)
    model.save_pretrained(tmp_path)
    assert all(path.exists() for path in results)
    model.net.fc.weight.data.zero_()
    model.save_pretrained(tmp_path)
    assert not any(path.exists() for path in results)
    for path in results:
        path.write_text("the user's file")
    model.net.fc.weight.data.fill_(1)
    model.save_pretrained(tmp_path)
    assert all(path.exists() for path in results)


@pytest.mark.parametrize(
    ("task", "expected"),
    [("single", "single_label_classification"), ("multi", "multi_label_classification"), ("regression", "regression")],
)
def test_config_has_the_problem_type_and_opens_in_timm(task, expected, tmp_path):
    zoo.load("se_test_resnet", pretrained=False, labels=["crack", "rust"], task=task).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["problem_type"] == expected
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True).num_classes == 2
