"""`zoo train`: train from a recipe or config file, with command-line overrides."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, get_loader

from zoo.cli import COMMANDS
from zoo.cli.commands.finetune import print_run_summary
from zoo.cli.parser import CommandParser, normalize_option_names
from zoo.training import config_file
from zoo.training.config import Config
from zoo.training.config_imports import GROUPS, check_imports
from zoo.training.train import train
from zoo.utils import hardware
from zoo.utils.config_utils import should_merge
from zoo.utils.errors import ZooError

_DICTIONARY_OPTIONS = ("--model_options", "--recipe.optimizer_args")
_GROUP_OPTIONS = tuple(f"--{group}" for group in GROUPS)
_SPLIT_OPTIONS = ("--config", *_DICTIONARY_OPTIONS, *_GROUP_OPTIONS)


class _TrainParser(CommandParser, config_file.ConfigParser):
    """Checks config files, and raises `ZooError` instead of exiting."""


def train_command(arguments: Sequence[str]) -> None:
    """Parse the command-line `arguments` into a config, train, and print a summary of the run."""
    parser = _TrainParser(prog="zoo train", description=f"{COMMANDS['train']}.", allow_abbrev=False)
    recipes = ", ".join(sorted(path.stem for path in config_file.RECIPE_DIRECTORY.glob("*.yaml")))
    parser.add_argument("-c", "--config", action=ActionConfigFile, help=f"A YAML file, or a recipe: {recipes}")
    config_file.add_config_arguments(parser)
    tokens = []
    for argument in normalize_option_names(arguments, "_"):
        tokens += argument.split("=", 1) if argument.partition("=")[0] in _SPLIT_OPTIONS else [argument]
    tokens = list(map(_expand_token, ["", *tokens], tokens, [*tokens[1:], "--"]))
    for option, value in pairwise(tokens):
        if option in _GROUP_OPTIONS and not value.startswith("{"):
            if not Path(value).is_file():
                raise ZooError(f"{option} takes a YAML file, and there is no file {value}. See `zoo train --help`.")
            check_imports(Path(value).read_text(errors="replace"), get_loader(parser.parser_mode), option[2:])
    parsed = parser.parse_args(list(_expand_dictionaries(tokens)))
    hardware.reuse_freed_memory()
    print_run_summary(train(config_file.parse_namespace(parsed)))


def _expand_token(previous: str, token: str, following: str) -> str:
    """Replace a recipe name with its path, and give a bare --resume or --overwrite the value true."""
    if previous in ("-c", "--config"):
        return config_file.find_config(token)
    return f"{token}=true" if token in ("--resume", "--overwrite") and following.startswith("-") else token


def _expand_dictionaries(tokens: list[str]) -> Iterator[str]:
    """Rewrite each dictionary that `should_merge` as one dotted option per key, which jsonargparse merges."""
    options: dict[str, Any] = dict.fromkeys(token[2:].partition("=")[0] for token in tokens if token.startswith("--"))
    remaining = list(tokens)
    while remaining:
        option, values = remaining.pop(0), None
        if option in _DICTIONARY_OPTIONS and remaining:
            with suppress(yaml.YAMLError):  # The parser reports it.
                values = yaml.safe_load(remaining[0])
        if values and should_merge(Config(), option[2:], options | {option[2:]: values}):
            remaining.pop(0)
            yield from (
                f"{option}.{key}={value if isinstance(value, str) else json.dumps(value)}"
                for key, value in values.items()
            )
        else:
            yield option
