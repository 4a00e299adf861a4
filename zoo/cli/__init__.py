"""Entry point of the `zoo` command line. Each subcommand's module is imported only when it runs."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from zoo.cli import imports
from zoo.utils.durations import count_time_from
from zoo.utils.errors import ZooError, format_suggestion
from zoo.utils.garbage_collection import disable_gc

COMMANDS = {
    "demo": "Classify a photo, then fine-tune, save and reload a model",
    "list": "List the models, their pretrained weights and their accuracy",
    "inspect": "Show how a dataset is read, without training",
    "predict": "Predict classes, multiple labels or regression targets for images",
    "embed": "Write image embeddings to a file",
    "evaluate": "Compute a model's metrics on labeled images",
    "finetune": "Fine-tune a model on your images, with automatic settings",
    "train": "Train from a recipe or config file, with every Trainer option",
    "convert": "Import a third-party checkpoint",
    "push": "Publish a saved model to the Hugging Face Hub",
    "export": "Export to ONNX, torch.export or OpenVINO",
    "benchmark": "Measure speed and memory",
    "explain": "Plot Grad-CAM heatmaps and attention gates",
    "compare": "Test whether attention improves a model on your data",
}
"""The summary of each subcommand. The function `NAME_command` in `commands/NAME.py` implements it."""
HELP_DIRECTORY = Path(__file__).with_name("help")
"""The --help texts, which scripts/write_help.py generates because importing a command takes seconds."""


def _format_usage() -> str:
    rows = "".join(f"  {name:<10} {summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: zoo COMMAND [ARGUMENTS]\n\nAttention networks with pretrained weights.\n\n"
        f"commands:\n{rows}\n`zoo COMMAND --help` shows a command's arguments.\n{imports.USAGE}"
    )


def _dispatch_command(name: str, arguments: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise ZooError(f"There is no command '{name}'.{format_suggestion(name, COMMANDS)} See `zoo --help`.")
    if {"-h", "--help"}.intersection(arguments):
        print((HELP_DIRECTORY / f"{name}.txt").read_text("utf-8"), end="")
    else:
        run_command(name, arguments)


def run_command(name: str, arguments: Sequence[str]) -> None:
    """Import the subcommand `name` and run it with the command-line `arguments`."""
    start_time = time.monotonic() if name in ("finetune", "train") else None
    is_new_process = "torch" not in sys.modules
    if is_new_process:
        # Registered first, so it runs last. Triton's bindings then report every frozen object as a leak on stderr.
        atexit.register(_redirect_to_devnull, 2)
    with disable_gc():
        from zoo.cli.parser import call_command

        module = import_module(f"zoo.cli.commands.{name}")
        if is_new_process:
            gc.freeze()  # Later garbage collections, including the one at exit, skip the imported objects.
    with count_time_from(start_time):
        call_command(name, getattr(module, f"{name}_command"), arguments)


def _redirect_to_devnull(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With status 1 for a ZooError or OSError, 130 for Ctrl-C, or 141 for a closed pipe.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may not cover every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        name, *arguments = imports.apply_import_flags(sys.argv[1:] if argv is None else argv) or ["--help"]
        if name in ("-h", "--help", "help"):
            print(_format_usage())
        elif name == "--version":
            print(version("attention-zoo"))
        else:
            _dispatch_command(name, arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        _redirect_to_devnull(sys.stdout.fileno())
        sys.exit(141)
    except (ZooError, OSError) as error:
        print(f"zoo: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
