"""The run directory: its file names, its single-writer lock, and atomic replacement of an earlier run.

A first run writes to the directory itself. A run that overwrites or extends another writes to a staging
subdirectory, whose files replace the old ones in one commit at the end.
"""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from zoo.training.callbacks.best_model import BestModelCallback
from zoo.training.config import Config
from zoo.training.config_file import STAMP, dump_config
from zoo.utils import files
from zoo.utils.atomic_directory import commit_files, finish_commit, lock_directory, reset_directory
from zoo.utils.errors import ZooError
from zoo.utils.overwrite_check import PREDICTIONS, FileType, check_overwrite, define_file_type
from zoo.weights import serialization
from zoo.weights.importers.safe_load import load_checkpoint
from zoo.weights.serialization import CONFIG_FILE, OPTIONAL_FILES, SPLIT_FILE, WEIGHTS_FILE
from zoo.weights.serialization import METRICS_FILE as METRICS_FILE
from zoo.weights.serialization import REPORT_FILE as REPORT_FILE

RUN_CONFIG_FILE, CHECKPOINT_FILE = "config.yaml", "last.ckpt"
OUT_OF_FOLD_FILE = "out_of_fold.csv"
LOG_DIRECTORY, STAGING_DIRECTORY, FOLDS_DIRECTORY = "logs", ".zoo-next", ".zoo-folds"
TEACHER_DIRECTORY = ".zoo-distillation"
_START_MARKER = ".zoo-starting"
"""Exists from the start of a new run until its first checkpoint."""
_DEFAULT_DIRECTORY = Path("runs", "finetune")
_MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, *OPTIONAL_FILES)


def _is_run_config(path: Path) -> bool:
    content = path.read_bytes()
    # Format 1 had no stamp, so only the adjacent files distinguish its config from a user's copy.
    is_in_run = any(path.with_name(name).exists() for name in (CHECKPOINT_FILE, METRICS_FILE, LOG_DIRECTORY))
    return content.startswith(STAMP.encode()) or (is_in_run and b"\nauto_steps: " in content)


def _is_run_checkpoint(path: Path) -> bool:
    content = load_checkpoint(path, mmap=True)
    return isinstance(content, dict) and BestModelCallback.state_key in content.get("callbacks", ())


_RUN_FILE_TYPES = {
    RUN_CONFIG_FILE: FileType("a config written by a run", _is_run_config),
    CHECKPOINT_FILE: FileType("a run's checkpoint", _is_run_checkpoint),
    **serialization.RESULT_FILE_TYPES,
    OUT_OF_FOLD_FILE: PREDICTIONS,
    SPLIT_FILE: define_file_type("a run's split", rb'\A\{\n  "val": \{\n.*: "[0-9a-f]{32}"', 8192),
}


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run.

    Attributes:
        out: The directory that holds the finished run.
        work_directory: Where the run writes: `out`, or its staging subdirectory.
        checkpoint: The checkpoint to resume from, if any.
    """

    out: Path
    work_directory: Path
    checkpoint: Path | None = None

    def begin_run(self, config: Config, holdout_digests: dict[str, str]) -> None:
        """Prepare the work directory, and write `config` to config.yaml and `holdout_digests` to split.json."""
        directory = self.work_directory
        resumes_in_place = self.checkpoint is not None and self.checkpoint.parent == directory
        if directory != self.out and not resumes_in_place:
            reset_directory(directory)
        if self.checkpoint is None:
            (directory / _START_MARKER).touch()
        elif (
            not resumes_in_place
        ):  # The saved model may remain the best. The checkpoint, copied last, marks completion.
            for name in filter(lambda name: (self.out / name).exists(), (*_MODEL_FILES, CHECKPOINT_FILE)):
                with (self.out / name).open("rb") as source, files.open_atomic(directory / name) as target:
                    shutil.copyfileobj(source, target)
        finish_commit(directory)
        self.write_config(config)
        if holdout_digests:
            files.write_atomic(directory / SPLIT_FILE, files.format_json({"val": holdout_digests}))

    def write_config(self, config: Config) -> None:
        """Write `config` to the work directory's config.yaml."""
        files.write_atomic(self.work_directory / RUN_CONFIG_FILE, dump_config(config))

    def clear_start_marker(self) -> None:
        """Record that the run has a checkpoint, so that `--resume` may no longer restart it from scratch."""
        (self.work_directory / _START_MARKER).unlink(missing_ok=True)

    def commit_run(self) -> None:
        """Replace the earlier run in `out` with the staged files, if any. Edits of the model card are kept."""
        self.clear_start_marker()
        if self.work_directory != self.out:
            serialization.merge_staged_card(self.out, self.work_directory)
            commit_files(self.work_directory, remove=(*_RUN_FILE_TYPES, *_MODEL_FILES, _START_MARKER))


@contextmanager
def lock_run_directory(config: Config) -> Iterator[RunDirectory]:
    """Lock the output directory of `config` and yield its paths. Its files do not change before `begin_run`.

    Raises:
        ZooError: If the directory is remote or locked, or holds files that this run may not replace.
    """
    if config.out is not None and re.match(r"\w{2,}:/", str(config.out)):
        raise ZooError(f"out={config.out} must be a local directory, on a file system that all nodes share.")
    is_new = config.out is None and not (config.resume or config.overwrite)
    out = _create_default_directory() if is_new else get_output_directory(config)
    with lock_directory(out, is_new=is_new):
        yield _resolve_run_paths(out, config)


def get_output_directory(config: Config) -> Path:
    """Return the directory to resume or overwrite: `config.out`, or else the highest-numbered default directory."""
    if config.out is not None:
        return Path(config.out).expanduser()
    paths = _DEFAULT_DIRECTORY.parent.glob(f"{_DEFAULT_DIRECTORY.name}-*")
    latest = max(map(int, filter(str.isdecimal, (path.name.rpartition("-")[2] for path in paths))), default=None)
    return Path(f"{_DEFAULT_DIRECTORY}-{latest}") if latest else _DEFAULT_DIRECTORY


def _create_default_directory() -> Path:
    """Create the first of runs/finetune, runs/finetune-2 and so on that does not exist."""
    path, numbers = _DEFAULT_DIRECTORY, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir(parents=True)  # Atomic: only one of several concurrent runs succeeds.
            return path
        path = Path(f"{_DEFAULT_DIRECTORY}-{next(numbers)}")


def _resolve_run_paths(out: Path, config: Config) -> RunDirectory:
    serialization.check_save_directory(out)
    for name, file_type in _RUN_FILE_TYPES.items():
        check_overwrite(out / name, file_type)
    staging = out / STAGING_DIRECTORY
    existing = [name for name in (*_RUN_FILE_TYPES, WEIGHTS_FILE) if (out / name).exists()]
    checkpoints = [path for path in (staging / CHECKPOINT_FILE, out / CHECKPOINT_FILE) if path.exists()]
    if config.resume and checkpoints:
        return RunDirectory(out, staging if METRICS_FILE in existing else checkpoints[0].parent, checkpoints[0])
    # Without a checkpoint, a restart is safe only if the run was killed before its first one.
    can_restart = (out / _START_MARKER).exists() or not {WEIGHTS_FILE, METRICS_FILE}.intersection(existing)
    if existing and not config.overwrite and not (config.resume and can_restart):
        resume_hint = "--resume continues it, " if checkpoints or can_restart else ""
        raise ZooError(
            f"{out} already holds a run or a model ({', '.join(existing)}). "
            f"Choose another --out; {resume_hint}--overwrite replaces it."
        )
    return RunDirectory(out, staging if existing and config.overwrite else out)
