"""Removal of credentials from text that is printed or stored."""

import re
from typing import Any

REDACTED = "REDACTED"
# A `Path` collapses the two slashes. "::" joins URLs, and punctuation at the end belongs to the surrounding sentence.
_URL = re.compile(r"([A-Za-z][\w+]{1,20}://?)((?:(?!::\w+:)\S)*[^\s.,:;'\")])")
_USER_INFO = re.compile(r"[^/?]*@|[^/?:]*:(?![0-9]+/)[^?@]*@")
_SECRET_NAME = re.compile(r"((api|access|secret).?key|token|password|secret|authorization)$", re.IGNORECASE)


def _redact_url(match: re.Match[str]) -> str:
    scheme, location = match.groups()
    # In other schemes, a name without a password is an account or a container, as in abfs://container@account.
    if (user_info := _USER_INFO.match(location)) and (":" in user_info[0] or "http" in scheme.lower()):
        location = f"{REDACTED}@{location[user_info.end() :]}"
    path, separator, _ = location.partition("?")
    return f"{scheme}{path}{separator and f'?{REDACTED}'}"


def redact_urls(text: str) -> str:
    """Replace the user name, password and query of each URL in `text` with `REDACTED`."""
    return _URL.sub(_redact_url, text)


def redact_settings(value: Any, name: object = "") -> Any:
    """Return a copy of the nested `value`, without the credentials in its URLs or in settings such as `api_key`."""
    if isinstance(value, dict):
        return {key: redact_settings(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return REDACTED if _SECRET_NAME.search(str(name)) else redact_urls(value)


def find_redacted_names(value: Any, name: str = "") -> list[str]:
    """Return the dotted names of the settings in the nested `value` that `redact_settings` has changed."""
    if isinstance(value, dict):
        return [path for key, item in value.items() for path in find_redacted_names(item, f"{name}.{key}")]
    if isinstance(value, list):
        return [path for item in value for path in find_redacted_names(item, name)]
    return [name[1:]] if isinstance(value, str) and is_redacted(value) else []


def is_redacted(text: str) -> bool:
    """Return whether `text` is `REDACTED`, or has a URL from which `redact_urls` removed something."""
    return text == REDACTED or f"/{REDACTED}@" in text or f"?{REDACTED}" in text
