"""Who may ask, and how much they may send."""

import secrets
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from anymoe.models.server import is_loopback

MAX_BYTES = 8 << 20


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(status, message)
        self.code = code


def admit(request: Request, key: str | None) -> None:
    """With no key, only this machine's own programs: a web page can reach loopback, even under its own host name."""
    if key is None:
        for header, prefix in (("Host", "//"), ("Origin", "")):
            if (value := request.headers.get(header)) is not None and not _is_local(prefix + value):
                raise HTTPException(403, f"{header} is {value!r}, but must be loopback unless the server has --api-key")
    elif request.scope["path"] != "/health":
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


async def read(request: Request) -> bytes:
    # A web page can post any other type to this machine without its browser asking first.
    if (kind := request.headers.get("content-type", "").partition(";")[0].strip().lower()) != "application/json":
        raise HTTPException(415, f"Content-Type is {kind!r}, but must be application/json")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise HTTPException(413, f"the request is over {MAX_BYTES >> 20} MiB, but must be no larger")
    except ClientDisconnect as error:
        raise ValueError("the request is cut short") from error
    return bytes(body)
