"""Who may use a server: this machine's programs or, if it has a token, whoever gives that. Never a web page."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers

from sluicedb.core.errors import AccessError, InputError
from sluicedb.remote.transport import check_token

MIN_TOKEN = 16
TOKEN_VARIABLE = "SLUICEDB_TOKEN"
HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:]*))(?::\d*)?")


class TokenError(AccessError):
    """A request's token is missing or wrong."""


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine. No name is looked up: its owner could change it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(host: str, token: str | None) -> None:
    """Refuse to listen where other machines could connect, unless there is a token."""
    if token is not None and len(check_token(token)) < MIN_TOKEN:
        raise InputError(f"the token must have at least {MIN_TOKEN} characters; secrets.token_urlsafe() makes one")
    if token is None and not is_loopback(host):
        raise InputError(
            f"other machines could reach {host!r}, so the server needs a token: set {TOKEN_VARIABLE}, or pass "
            "--token-file"
        )


def check_request(headers: Headers, token: str | None, is_public: bool) -> None:
    """Raise AccessError unless a request may be answered. A public route needs no token.

    A browser sends Origin with each POST. A page whose own name is made to resolve to this machine could still GET, but
    it would send that name as Host. It cannot know a token, so with one any Host is taken.
    """
    if "origin" in headers:
        raise AccessError("the request has an Origin header, and this server does not answer web pages")
    if token is None:
        host = HOST_HEADER.fullmatch(headers.get("host", ""))
        if not host or not is_loopback(host["ipv6"] or host["name"] or ""):
            raise AccessError("without a token, the server answers only to the Host localhost, 127.0.0.1 or [::1]")
    elif not is_public:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
            raise TokenError("the token is missing or wrong; pass token= to connect, or send Authorization: Bearer")
