"""Uploads to the Hugging Face Hub: validation of the target, and one commit that is retried after transient errors."""

import json
from collections.abc import Callable
from contextlib import suppress

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, get_token
from huggingface_hub.utils import get_session, hf_raise_for_status, httpx, validate_repo_id

from zoo.utils.console import escape_unprintable, log
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.retries import call_with_retries
from zoo.weights.hub import LOGIN_HINT, REPOSITORY_PATTERN, DownloadOptions, download_file, translate_errors
from zoo.weights.publishing import Release, UploadResult
from zoo.weights.serialization import CARD_FILE, CONFIG_FILE, OPTIONAL_FILES

_RETRY_DELAYS = (1, 2, 4, 8, 16)
_TRANSIENT_STATUS_CODES = (408, 412, 429, 500, 502, 503, 504)
"""412 means that the branch has moved since the commit's parent was read."""


def _call_with_retries[T](function: Callable[[], T]) -> T:
    """Call `function`, and repeat it after a transient error. The client itself retries only file transfers."""
    return call_with_retries(function, _RETRY_DELAYS, _is_transient, lambda _: "A request to the Hub failed.")


def _is_transient(error: BaseException | None) -> bool:
    # `create_commit` parses the validation response before it checks the status, and a proxy's error is HTML.
    if isinstance(error, httpx.TransportError | json.JSONDecodeError):
        return True
    if isinstance(error, httpx.HTTPStatusError | errors.HfHubHTTPError):
        return error.response.status_code in _TRANSIENT_STATUS_CODES
    return error is not None and _is_transient(error.__cause__)


def check_push(
    repository: str, token: str | None = None, license: str | None = None, private: bool = True, dry_run: bool = False
) -> None:
    """Validate the arguments of a push, without creating anything on the Hub.

    Args:
        repository: The Hub repository, as `user/name`.
        token: The Hub token. By default, that of the logged-in user.
        license: The license identifier, if any.
        private: Whether the repository must be private.
        dry_run: Run only the checks that need no request.

    Raises:
        ZooError: The name, token or license is invalid, or `private` is set and the repository is public.
    """
    if not REPOSITORY_PATTERN.fullmatch(repository):
        raise ZooError(f"{repository!r} is not a valid Hub repository name. Expected user/name.")
    with translate_errors(repository):
        validate_repo_id(repository)
        if not dry_run:
            if not (token or get_token()):
                raise ZooError(f"Publishing needs a Hub token with write access: {LOGIN_HINT}.")
            api = HfApi(token=token)
            _call_with_retries(lambda: _check_account(api, repository))
            _check_visibility(_call_with_retries(lambda: _find_repository(api, repository)), private)
            if license:
                _call_with_retries(lambda: _check_card(api, f"---\nlicense: {json.dumps(license)}\n---\n"))
    if license and license != license.lower():
        raise ZooError(f"license={license!r} must be lowercase: {license.lower()!r}.")


def _check_card(api: HfApi, text: str) -> None:
    """Validate a card on the Hub. `RepoCard.validate` of huggingface_hub 1.x ignores the configured endpoint."""
    body = {"repoType": "model", "content": text}
    response = get_session().post(f"{api.endpoint}/api/validate-yaml", json=body, headers={"Accept": "text/plain"})
    if response.status_code == 400:
        raise ValueError(response.text)
    hf_raise_for_status(response)


def _check_account(api: HfApi, repository: str) -> None:
    try:
        account = api.whoami()
    except errors.HfHubHTTPError as error:
        # Only an invalid token is an error: whoami has a strict rate limit, and a mirror may parse it as a repository.
        cause = error.__cause__ or error
        if error.response.status_code != 401 or isinstance(cause, errors.RepositoryNotFoundError):
            return
        raise cause from None
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise ZooError(f"Your Hub token is read-only. Create one with write access, and {LOGIN_HINT}.")
    owners = [owner["name"] for owner in (account, *account.get("orgs", ()))]
    # A fine-grained token may have access to namespaces that whoami does not list.
    if role == "write" and repository.split("/")[0].lower() not in map(str.lower, owners):
        namespaces = escape_unprintable(format_truncated_list(owners))
        raise ZooError(f"Your Hub token cannot write to {repository}. The namespace must be one of: {namespaces}.")


def _find_repository(api: HfApi, repository: str) -> ModelInfo | None:
    with suppress(errors.RepositoryNotFoundError):
        return api.model_info(repository)
    return None


def _list_files(info: ModelInfo) -> set[str]:
    return {file.rfilename for file in info.siblings or ()}


def _check_visibility(info: ModelInfo | None, private: bool) -> None:
    """Raise `ZooError` if the repository is public and `private` is set. `create_repo` would leave it public."""
    if info and private and not info.private:
        raise ZooError(f"{info.id} exists and is public, so nothing was uploaded. Pass --public (private=False).")


def push_release(release: Release, private: bool, token: str | None, message: str) -> UploadResult:
    """Upload `release` in one commit. If that fails, delete the repository if this call created it.

    Call `check_push` first, with the same `private` and `token`. Any failure raises `ZooError`.
    """
    if not message:
        raise ZooError("commit_message must not be empty.")
    api, repository, is_created = HfApi(token=token), release.repository, False

    def commit_files() -> UploadResult:
        nonlocal is_created
        files = None
        if (info := _find_repository(api, repository)) is None:
            files = release.build_files({})
            _check_card(api, files[CARD_FILE].decode())
            is_created = True  # Set first, because the request may succeed although its response is lost.
            api.create_repo(repository, private=private, exist_ok=True)
            info = api.model_info(repository)
        _check_visibility(info, private)
        remote_names, options = _list_files(info), DownloadOptions(info.sha, token)
        names = remote_names & {CARD_FILE, CONFIG_FILE}
        if names or not files:
            files = release.build_files({name: download_file(repository, name, options)[1] for name in names})
        additions = [CommitOperationAdd(name, data) for name, data in files.items()]
        deletions = [CommitOperationDelete(name) for name in OPTIONAL_FILES if name in remote_names - files.keys()]
        # With `parent_commit`, the Hub rejects the commit if someone has edited the card since it was read.
        commit = api.create_commit(repository, [*additions, *deletions], commit_message=message, parent_commit=info.sha)
        if info.private and not private:
            log.warning("%s exists and stays private; change its visibility on the Hub.", repository)
        return UploadResult(repository, commit.oid, files)

    with translate_errors(repository):
        try:
            return _call_with_retries(commit_files)
        except BaseException:
            if is_created:
                _delete_empty_repository(api, repository)
            raise


def _delete_empty_repository(api: HfApi, repository: str) -> None:
    def delete_if_empty() -> None:
        # The Hub adds .gitattributes to each new repository.
        if (info := _find_repository(api, repository)) and _list_files(info) == {".gitattributes"}:
            api.delete_repo(repository, missing_ok=True)

    try:
        _call_with_retries(delete_if_empty)
    except (httpx.HTTPError, OSError):
        log.warning("Could not delete the empty repository %s. The next push will use it.", repository)
