"""HTTP requests with retries, and access tokens. No error message contains a URL's query or password."""

from __future__ import annotations

import json
import threading
import time
from datetime import datetime
from http.client import responses
from typing import TYPE_CHECKING, Any

from sarcfar._base.extras import require_module
from sarcfar.scene._io.file_access import Url
from sarcfar.scene._io.http_ranges import RequestError

if TYPE_CHECKING:
    from urllib3 import Retry

PLANETARY_COMPUTER_URL = "https://planetarycomputer.microsoft.com/api"
TIMEOUT_SECONDS = (30, 120)  # to connect, and between bytes
MAX_DOCUMENT_BYTES = 256 << 20

_BACKOFF_SECONDS = 1.0
_RENEWAL_MARGIN_SECONDS = 60.0

_tokens: dict[str, tuple[str, float]] = {}
"""The token and its renewal time, by token URL. They exist only in this process's memory."""
_token_lock = threading.Lock()


def create_retry_policy() -> Retry:
    """Return a policy that retries connection errors, 429 and 5xx, and honours Retry-After."""
    return require_module("urllib3", "geo").Retry(
        total=5,
        connect=2,
        backoff_factor=_BACKOFF_SECONDS,
        status_forcelist=(429, *range(500, 600)),
        allowed_methods=None,  # a search is a POST, but it is idempotent
        raise_on_status=False,
    )


def describe_status(status: int | None) -> str:
    """Return the reason for a failed request. `status` is None if there was no response."""
    if status is None:
        return "the server did not respond; check the URL and the network"
    return f"the server returned HTTP {status} {responses.get(status, '')}".rstrip()


def fetch_bytes(address: str) -> bytes:
    """Return the body of a GET request."""
    requests = require_module("requests", "geo")
    body = bytearray()
    try:
        with requests.Session() as session:
            session.mount(
                "http://", adapter := requests.adapters.HTTPAdapter(max_retries=create_retry_policy())
            )
            session.mount("https://", adapter)
            with session.get(address, timeout=TIMEOUT_SECONDS, stream=True) as response:
                response.raise_for_status()
                for chunk in response.iter_content(1 << 20):
                    body += chunk
                    if len(body) > MAX_DOCUMENT_BYTES:
                        raise RequestError(
                            f"{Url(address)}: is over the limit of {MAX_DOCUMENT_BYTES:,} bytes"
                        )
    except requests.RequestException as error:
        status = getattr(error.response, "status_code", None)
        raise RequestError(f"{Url(address)}: {describe_status(status)}") from None
    return bytes(body)


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None


def get_token(token_url: str, rejected_token: str | None = None) -> str:
    """Return a shared access signature from Planetary Computer's `token_url`, renewed before it expires.

    It is also renewed if it equals `rejected_token`, which the storage server refused.
    """
    with _token_lock:
        token, renewal_time = _tokens.get(token_url, ("", 0.0))
        if token == rejected_token or time.time() >= renewal_time:
            body = fetch_bytes(token_url)
            try:
                reply = parse_json(body)
                token, expiry = reply["token"], datetime.fromisoformat(reply["msft:expiry"]).timestamp()
            except (ValueError, KeyError, TypeError):
                raise RequestError(f"{token_url}: the response has no token and msft:expiry") from None
            _tokens[token_url] = token, expiry - _RENEWAL_MARGIN_SECONDS
        return token
