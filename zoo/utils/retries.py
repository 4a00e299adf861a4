"""Retries of network requests, with backoff and the delay that the server requests."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from huggingface_hub.utils import parse_ratelimit_headers

from zoo.utils.console import log

MAX_DELAY_SECONDS = 600
"""The Hub counts requests in windows of 5 minutes."""


def get_response(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status and headers that `error` or one of its causes has."""
    if error is None:
        return None, {}
    response: Any = getattr(error, "response", error)
    if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):  # botocore
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    if status := getattr(response, "status_code", None) or getattr(response, "status", None):  # httpx, aiohttp
        return status, getattr(response, "headers", None) or {}
    return get_response(error.__cause__)


def get_requested_delay(error: BaseException) -> float:
    """Return the seconds that the response of `error` requests in Retry-After, a number or a date, or in RateLimit."""
    headers = get_response(error)[1]
    limit, value = parse_ratelimit_headers(headers), headers.get("retry-after", "")
    delays: list[float] = [limit.reset_in_seconds if limit and not limit.remaining else 0]
    with suppress(ValueError):
        delays.append(float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time())
    return max(delays)


def call_with_retries[T](
    function: Callable[[], T],
    backoff_delays: Iterable[float],
    is_transient: Callable[[Exception], bool],
    format_error: Callable[[Exception], str],
) -> T:
    """Call `function`, and repeat it after each transient error.

    An error is raised if it is not transient, follows the last retry, or requests more than `MAX_DELAY_SECONDS`.

    Args:
        function: The request.
        backoff_delays: The minimum seconds to wait before each retry.
        is_transient: Returns whether a retry could succeed after an error.
        format_error: Returns the sentence to log for an error.
    """
    for backoff in backoff_delays:
        try:
            return function()
        except Exception as error:
            if not is_transient(error) or (delay := max(backoff, get_requested_delay(error))) > MAX_DELAY_SECONDS:
                raise
            if delay >= 1:
                log.warning("%s Retrying in %.0f s.", format_error(error), delay)
            time.sleep(delay)
    return function()
