"""Where the gateway is and how to authenticate: from arguments, then the environment, then a pod's mounted files."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from thimble.errors import ConfigurationError

IN_CLUSTER_ADDRESS = "thimble-gateway.thimble-system.svc:443"
MOUNTED = Path("/var/run/secrets/thimble")
_VISIBLE_ASCII = re.compile(r"[!-~]+")

LocalPath = str | os.PathLike[str]
Token = str | Callable[[], str]


def address(given: str | None) -> str:
    chosen = given or os.environ.get("THIMBLE_ADDR") or IN_CLUSTER_ADDRESS
    return chosen.strip().removeprefix("https://").rstrip("/")


def ca_file(given: LocalPath | None) -> LocalPath | None:
    """None means the public roots."""
    return given or os.environ.get("THIMBLE_CA_FILE") or _mounted("ca.crt")


def token(given: Token | None, given_file: LocalPath | None) -> Token:
    if given == "":
        # Do not fall back to the environment's token, which may be stronger than the one the caller meant.
        raise ConfigurationError("The token is empty.")
    if not given and not given_file:
        given = os.environ.get("THIMBLE_TOKEN")
        given_file = os.environ.get("THIMBLE_TOKEN_FILE") or _mounted("token")
    if given:
        return given
    if not given_file:
        raise ConfigurationError(f"Give a credential: THIMBLE_TOKEN, THIMBLE_TOKEN_FILE, or the file {MOUNTED}/token.")
    # The file is read for each call. That costs microseconds, and works however the token is rotated.
    return partial(read, given_file)


def authorization(token: Token) -> tuple[tuple[str, str]]:
    text = token if isinstance(token, str) else token()
    text = text.strip()
    if not _VISIBLE_ASCII.fullmatch(text):
        raise ConfigurationError("The token is empty, or has characters that no token has.")
    return (("authorization", f"Bearer {text}"),)


def read(path: LocalPath) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode("utf-8-sig", "replace")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None


def _mounted(name: str) -> Path | None:
    return MOUNTED / name if os.path.exists(MOUNTED / name) else None
