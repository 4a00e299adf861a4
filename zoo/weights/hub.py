"""Checksum-verified downloads from the Hugging Face Hub, and the translation of its client's errors."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import safetensors.torch
from huggingface_hub import constants, errors, hf_hub_download

from zoo.utils.console import escape_unprintable
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.weights import serialization
from zoo.weights.serialization import ADDED_WEIGHTS_FILE, CONFIG_FILE, DETECTOR_FILE, RECORD_FILE, WEIGHTS_FILE
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights

REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"

# httpcore2 2.19 raises OverflowError on each new connection if the timeout exceeds 2**31 ms (24.8 days).
# `hf_hub_download` prefers this constant, which the environment sets, to its `etag_timeout` argument.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)


@dataclass(frozen=True)
class DownloadOptions:
    """Keyword arguments of `huggingface_hub.hf_hub_download`."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: PathLike | None = None
    local_files_only: bool = False


@contextmanager
def translate_errors(repository: str) -> Iterator[None]:
    """Convert any exception of the Hub client to a `ZooError` that names `repository`."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # The client's transport errors differ between its releases.
        raise ZooError(_format_error(error, repository)) from error


def _format_error(error: BaseException, repository: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated. Request access on its Hub page, then {LOGIN_HINT}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"No directory or Hub repository is named {repository}. If it is private, {LOGIN_HINT}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no such revision. Pass an existing branch, tag or commit hash."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repository} is not a zoo model: it lacks {CONFIG_FILE} or {WEIGHTS_FILE}."
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.HfHubHTTPError):
            return _format_http_error(cause, repository)
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{repository} is not in the cache, and the Hub is unreachable or offline mode is on. Load it online."
    if isinstance(error, ValueError):  # The client raises this for an invalid name, card or file.
        return f"The Hub rejected {repository}: {_format_one_line(error)}"
    return f"The transfer of {repository} failed: {error}. Check the network and try again."


def _format_http_error(error: errors.HfHubHTTPError, repository: str) -> str:
    status, reason = error.response.status_code, _format_one_line(error.server_message or "")
    message = f"The Hub returned HTTP {status} for {repository}{reason and ': '}{reason.rstrip('.')}."
    if status == 401 or (status == 403 and not reason):
        return f"{message} Check your token's permissions: {LOGIN_HINT}."
    return f"{message} Try again later." if status == 429 or status >= 500 else message


def _format_one_line(reason: object) -> str:
    return escape_unprintable(" ".join(str(reason).split()))


def _has_valid_checksum(path: Path, content: bytes, expected_sha256: str | None) -> bool:
    # The client does not verify downloads, but it names cached blobs by the Hub's Git SHA-1 or LFS SHA-256.
    blob_name = path.readlink().name if path.is_symlink() else ""
    if expected_sha256 or re.fullmatch("[0-9a-f]{64}", blob_name):
        return serialization.compute_sha256(content) == (expected_sha256 or blob_name)
    if re.fullmatch("[0-9a-f]{40}", blob_name):
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == blob_name
    return True


def download_file(
    repository: str, filename: str, options: DownloadOptions, expected_sha256: str | None = None
) -> tuple[Path, bytes]:
    """Download `filename` from `repository` and verify it. A corrupt copy is downloaded once more.

    Args:
        repository: The Hub repository, as `user/name`.
        filename: The file's path in the repository.
        options: The revision, token and cache settings.
        expected_sha256: The file's hash. By default, the Hub's checksum, if the cache uses symlinks.

    Returns:
        The file's path in the cache, and its content.

    Raises:
        ZooError: The download fails, or the checksum does not match.
    """
    for force in (False,) if options.local_files_only else (False, True):
        with translate_errors(repository):
            path = Path(hf_hub_download(repository, filename, force_download=force, **asdict(options)))
            content = path.read_bytes()
        if _has_valid_checksum(path, content, expected_sha256):
            return path, content
    raise ZooError(f"{filename} from {repository} fails its checksum: it is corrupt or has changed. Try again online.")


def download_model(repository: str, options: DownloadOptions) -> tuple[ModelSpec, Weights]:
    """Download the spec and weights of the zoo model in `repository`. Raise `ZooError` on any failure."""
    path, config = download_file(repository, CONFIG_FILE, options)
    spec = serialization.parse_spec(config, repository)
    # The cache names each snapshot directory by its commit. All files must come from the same commit.
    same_commit = replace(options, revision=path.parent.name)
    tensors = {}
    digests = {ADDED_WEIGHTS_FILE: spec.added_sha256, DETECTOR_FILE: spec.detector_sha256}
    for name, digest in ({WEIGHTS_FILE: spec.weights_sha256} | digests).items():
        if digest or name == WEIGHTS_FILE:
            tensors[name] = safetensors.torch.load(download_file(repository, name, same_commit, digest)[1])
    if spec.record_sha256:
        record_path, _ = download_file(repository, RECORD_FILE, same_commit, spec.record_sha256)
        spec = replace(spec, trained_on=serialization.read_training_record(record_path, spec))
    return serialization.deserialize_model(spec, tensors)
