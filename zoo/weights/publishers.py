"""Download, conversion and caching of the checkpoints that their authors host outside the Hub."""

import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode

from zoo.utils.atomic_directory import get_committed_path, hold_lock, reset_directory
from zoo.utils.console import escape_unprintable, log
from zoo.utils.errors import ZooError
from zoo.utils.files import get_cache_directory
from zoo.weights.hub import DownloadOptions
from zoo.weights.importers.convert import import_checkpoint
from zoo.weights.manifest import ManifestEntry
from zoo.weights.serialization import WEIGHTS_FILE, read_model, save_model

TIMEOUT_SECONDS, RETRY_COUNT = 30, 2
_GDOWN_ADVICE = re.compile(r"(You may still be able|The received bytes are kept).*", re.DOTALL)
"""The ends of gdown's messages, which refer to its own command line and to partial files that are deleted here."""


def fetch_checkpoint(entry: ManifestEntry, options: DownloadOptions) -> tuple[Path, dict[str, Any]]:
    """Download and convert the checkpoint of `entry`, unless the cache has it as a saved model.

    One process downloads, and any others wait for its result. Only a converted file enters the cache.

    Returns:
        The path of the converted safetensors file, and the options of the network that it contains.

    Raises:
        ZooError: The checkpoint is not cached, and cannot be downloaded or converted.
    """
    directory = Path(options.cache_dir or get_cache_directory()).expanduser() / "checkpoints" / entry.name
    if cached := _read_cache(entry, directory):
        return cached
    if options.local_files_only or is_offline_mode():
        raise ZooError(f"{entry.name} is not in the cache, and offline mode is on. {_format_remedy(entry, directory)}")
    staging = directory.with_name(f".{entry.name}.download")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(directory.with_name(f".{entry.name}.lock")):
            if cached := _read_cache(entry, directory):
                return cached
            try:
                spec, weights = import_checkpoint(_download_file(entry, reset_directory(staging)), entry.name)
                shutil.rmtree(directory, ignore_errors=True)  # A corrupt entry of the cache.
                save_model(directory, spec, weights)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (ZooError, OSError) as error:
        reason = escape_unprintable(" ".join(str(error).replace(str(staging / "_")[:-1], "").split())).rstrip(".")
        raise ZooError(f"{entry.name} could not be fetched: {reason}.\n{_format_remedy(entry, directory)}") from error
    return directory / WEIGHTS_FILE, spec.options


def _read_cache(entry: ManifestEntry, directory: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the result of `fetch_checkpoint` if `directory` has an intact model of the architecture of `entry`."""
    with suppress(ZooError, OSError):
        spec, _ = read_model(directory)
        if spec.architecture == entry.architecture:
            return get_committed_path(directory, WEIGHTS_FILE), spec.options
    return None


def _download_file(entry: ManifestEntry, directory: Path) -> Path:
    import gdown  # Deferred: it imports an HTML parser, which no other command needs.

    url = str(entry.url)
    path = directory / ("checkpoint.pth.zip" if url.endswith(".zip") else "checkpoint.pth")
    log.info("Downloading %s from %s", entry.name, url)
    try:
        options: Any = {"use_cookies": False, "timeout": TIMEOUT_SECONDS, "retries": RETRY_COUNT}
        gdown.download(url, str(path), quiet=not sys.stderr.isatty(), **options)
    except gdown.exceptions.DownloadError as error:  # The exceptions of requests are subclasses of OSError.
        raise ZooError(_GDOWN_ADVICE.sub("", str(error))) from error
    return path


def _format_remedy(entry: ManifestEntry, directory: Path) -> str:
    command = f"zoo convert FILE --architecture {entry.name} --out {shlex.quote(str(directory))} --overwrite"
    return f"Download {entry.url} in a browser, and run `{command}`. The name then loads offline."
