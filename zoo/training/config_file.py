"""Parsing and writing of YAML configs, in which a Trainer's callbacks and loggers are named by `class_path`."""

import os
import re
from dataclasses import is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from docstring_parser import parse
from jsonargparse import ArgumentError, ArgumentParser, Namespace, get_loader
from lightning.pytorch import Trainer

from zoo.classifier.recipe import Recipe
from zoo.data.config import DataSettings
from zoo.training.config import DEFAULT_TEACHER, Config
from zoo.training.config_imports import check_imports
from zoo.utils.config_utils import apply_overrides, get_field_values
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike, get_bundled_path
from zoo.utils.redaction import find_redacted_names, redact_settings

RECIPE_DIRECTORY = get_bundled_path("configs")
STAMP = "# The settings of a zoo run."
"""The first line of a config.yaml written by a run. It identifies the files of earlier runs, so it must not change."""
_PATH_OPTION_HELP = {
    "model": "A model name, a saved model directory or a Hub repository.",
    "out": "The run directory. By default, a new one in runs/.",
    "data.source": "The images: class directories, a table, an archive, shards, or hf:user/name.",
    "teacher": "A model name, saved model directory or Hub repository, whose outputs and features the model learns.",
    "unlabeled": f"Images that the teacher labels, from any source. The default teacher is {DEFAULT_TEACHER}.",
}
_TEXT_OPTIONS = {
    Config: {"positive", "max_time"},
    DataSettings: {
        *("label_column", "path_column", "split_column", "group_column"),
        *("image_root", "tag_separator", "missing_values"),
    },
}
"""The options that hold text from a dataset. jsonargparse would parse 'null' or '#N/A' a second time, as None."""


class _Dumper(yaml.SafeDumper):
    """Also quotes strings such as 1e3, which are numbers in jsonargparse's YAML 1.2."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.][\w.+-]*$"), list("-+0123456789."))


class ConfigParser(ArgumentParser):
    """A parser that runs no untrusted code from a config file, and prints no credentials for --print_config."""

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        """Check and parse the `content` of a config. `parse_path` and --config call this."""
        check_imports(content, get_loader(self.parser_mode))
        return super().parse_string(content, *args, **kwargs)

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """Return a parsed config as YAML, without credentials."""
        text = super().dump(*args, **kwargs)
        redacted = redact_settings(values := get_loader(self.parser_mode)(text))
        return text if redacted == values else yaml.dump(redacted, Dumper=_Dumper, sort_keys=False)


def find_config(config: PathLike) -> str:
    """Return the path of `config`: a file, or the name of a bundled recipe in configs/, from any working directory."""
    bundled = RECIPE_DIRECTORY / f"{Path(config).name.removesuffix('.yaml')}.yaml"
    is_name = Path(config).parent in (Path(), Path("configs"))
    return str(bundled if is_name and bundled.exists() and not Path(config).is_file() else config)


def _parse_text(value: Any) -> Any:
    """Return `value` unchanged. Its dataclass validates the type."""
    return value


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add an option to `parser` for each field of `Config` and its nested groups, and return `parser`."""
    groups = {"data": DataSettings, "recipe": Recipe, "trainer": Trainer}
    for name, help_text in _PATH_OPTION_HELP.items():
        parser.add_argument(f"--{name}", type=str | None, help=help_text)
    for prefix, owner in (("", Config), ("data.", DataSettings)):
        for entry in parse(owner.__doc__ or "").params:
            if entry.arg_name in _TEXT_OPTIONS[owner]:
                parser.add_argument(f"--{prefix}{entry.arg_name}", type=_parse_text, help=entry.description)
    parser.add_class_arguments(Config, skip={*_PATH_OPTION_HELP, *_TEXT_OPTIONS[Config], *groups}, instantiate=False)
    for name, group_class in groups.items():
        skip: Any = {"seed", "source", "transform", *_TEXT_OPTIONS[DataSettings]} if name == "data" else None
        parser.add_class_arguments(group_class, name, skip=skip, instantiate=False)
    parser.set_defaults({"trainer.num_sanity_val_steps": 0, "trainer.log_every_n_steps": 10})
    return parser


@cache
def _get_parser() -> ArgumentParser:
    return add_config_arguments(ConfigParser(exit_on_error=False))


def parse_namespace(namespace: Namespace) -> Config:
    """Convert the `namespace` of parsed options to a `Config`."""
    return apply_overrides(Config(), {name: value for name, value in namespace.as_dict().items() if name != "config"})


def read_config(config: PathLike) -> Config:
    """Read the YAML file or bundled recipe `config`. Raise `ZooError` if it is missing or invalid."""
    try:
        return parse_namespace(_get_parser().parse_path(find_config(config)))
    except (ArgumentError, TypeError, ZooError) as error:
        raise ZooError(f"{config}: {error}") from None


def read_format_1_config(path: Path) -> Config:
    """Read the config.yaml of a format 1 run, without the Trainer's arguments, which may name the user's classes."""
    try:
        values = yaml.safe_load(path.read_bytes()) | {"trainer": {}}
        return parse_namespace(_get_parser().parse_string(yaml.dump(values, Dumper=_Dumper)))
    except (ArgumentError, TypeError, yaml.YAMLError) as error:
        raise ZooError(f"{path}: {error}") from None


def fill_trainer_defaults(config: Config) -> Config:
    """Return `config` with `trainer` validated, and with a value for every Trainer argument.

    Raises:
        ZooError: If a Trainer argument is invalid, or a setting is a credential that `dump_config` removed.
    """
    if names := find_redacted_names({"model_options": config.model_options, "trainer": config.trainer}):
        raise ZooError(f"A run does not store credentials. Give these settings again: {', '.join(names)}.")
    return replace(config, trainer=_parse_trainer(config).as_dict()["trainer"])


def build_trainer_arguments(config: Config) -> dict[str, Any]:
    """Return the Trainer's keyword arguments, with each `class_path` entry of `config.trainer` instantiated."""
    return dict(vars(_get_parser().instantiate(_parse_trainer(config)).trainer))


def _parse_trainer(config: Config) -> Namespace:
    try:
        return _get_parser().parse_object({"trainer": config.trainer})
    except ArgumentError as error:
        raise ZooError(str(error)) from None


def dump_config(config: Config) -> str:
    """Return `config` as YAML without credentials. A comment lists each Python object, which is omitted."""
    comments: list[str] = []

    def serialize_value(value: Any, name: str) -> Any:
        if name not in (".data.source", ".unlabeled"):  # An in-memory source is omitted, whatever its container type.
            value = get_field_values(value) if is_dataclass(value) else value
            if isinstance(value, dict):
                return {key: serialize_value(item, f"{name}.{key}") for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [serialized for item in value if (serialized := serialize_value(item, name)) is not None]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        comments.append(f"# Left out: {name[1:]} had a Python object, {type(value).__name__}.\n")
        return None

    values = serialize_value(replace(config, resume=False, overwrite=False), "")
    del values["data"]["seed"], values["data"]["transform"]
    return f"{STAMP}\n{''.join(comments)}{yaml.dump(redact_settings(values), Dumper=_Dumper, sort_keys=False)}"
