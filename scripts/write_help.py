"""Generate each command's --help text in zoo/cli/help. Run this after changing a command's arguments or docstring."""

import io
import re
from contextlib import redirect_stdout, suppress

from zoo import cli
from zoo.utils.global_state import preserve_environment

_TRAINER_HELP = """
Lightning's Trainer:
  --trainer.NAME VALUE  Any argument of lightning.pytorch.Trainer, such as
                        --trainer.max_epochs 10. `zoo train --print_config`
                        lists them all, with their defaults.
"""


def render_help(command: str) -> str:
    """Return the --help text of `command`, with a short note in place of Lightning's Trainer options."""
    with preserve_environment(COLUMNS="82"), redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        cli.run_command(command, ["--help"])
    text = re.sub(r"<function\s+_parse_(\w+)\s+at\s+\w+>", r"\1", output.getvalue())
    text = re.sub(r"\s+\[--trainer CONFIG\].*?\n\n", f"\n{'':17}[--trainer.NAME VALUE]\n\n", text, count=1, flags=re.S)
    # The flags of --print_config depend on the version of jsonargparse and on its optional packages.
    text = re.sub(r"\s+The\s+supported\s+flags\s+are:[^.]*\.", "", text)
    # The Trainer's section is a title followed by indented lines.
    return re.sub(r"\n.*:\n  --trainer CONFIG.*\n(?:(?: .*)?\n)*", _TRAINER_HELP, text)


if __name__ == "__main__":
    cli.HELP_DIRECTORY.mkdir(exist_ok=True)
    for name in cli.COMMANDS:
        (cli.HELP_DIRECTORY / f"{name}.txt").write_text(render_help(name), "utf-8")
