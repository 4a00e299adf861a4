"""Recipes, and overrides of their settings from Python and from the command line."""

import json
from dataclasses import asdict

import pytest
import yaml
from support import read_metrics

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.training.config_file import read_config
from zoo.utils.config_utils import apply_overrides

CIFAR_OPTIONS = {"small_stem": True, "zero_init_last": False}
MUON_ARGS = {"momentum": 0.8, "nesterov": True, "ns_steps": 3}


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("cifar", {"model_options": {"drop_rate": 0.1}}, CIFAR_OPTIONS | {"drop_rate": 0.1}),
        (
            "cifar",
            {"model_options": {"attention_args": {"reduction": 4}}},
            CIFAR_OPTIONS | {"attention_args": {"reduction": 4}},
        ),
        ("cifar", {"model_options": {"small_stem": False}}, CIFAR_OPTIONS | {"small_stem": False}),
        ("cifar", {"model_options": {}}, {}),
        ("finetune", {"recipe.optimizer_args": {"eps": 1e-08}}, MUON_ARGS | {"eps": 1e-08}),
        ("finetune", {"recipe.optimizer_args": {"eps": 0.5}, "recipe.optimizer": "adamw"}, {"eps": 0.5}),
    ],
)
def test_dictionary_overrides_merge_with_the_recipe(recipe, overrides, expected, run_cli):
    options = [
        f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in overrides.items()
    ]
    exit_code, stdout, stderr = run_cli("train", "--config", recipe, *options, "--print_config")
    assert exit_code == 0, stderr
    for config in (yaml.safe_load(stdout), asdict(apply_overrides(read_config(recipe), overrides))):
        assert (config["model_options"] or config["recipe"]["optimizer_args"]) == expected


def test_source_of_splits_is_replaced_and_not_merged():
    config = zoo.Config(data=zoo.DataSettings({"train": "a", "val": "b"}))
    assert apply_overrides(config, {"data.source": {"train": "c"}}).data.source == {"train": "c"}


def test_cifar_recipe_trains_on_the_whole_training_split(tmp_path, capsys):
    for seed, split in enumerate(("train", "test")):
        draw_shapes(tmp_path / "data" / split, per_class=5, size=32, seed=seed)
    overrides = {"model": "test_resnet", "data.source": tmp_path / "data", "out": tmp_path / "run"}
    zoo.train("cifar", overrides | {"trainer.max_epochs": 1, "trainer.accelerator": "cpu"})
    assert "on 15 images" in capsys.readouterr().err
    assert read_metrics(tmp_path / "run")["test"]["samples"] == 15
