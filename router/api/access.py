"""The API key."""

import base64
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from twostroke.router.api.connection import id_headers
from twostroke.router.api.errors import ApiError, error_response


class RequireKey:
    """Middleware that refuses everything but /health without the key, before any body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = (_offered_key(name, value) for name, value in scope["headers"])
        if scope["path"] == "/health" or any(key and hmac.compare_digest(key, self._key) for key in offered):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        error = ApiError(message, status=401, code="invalid_api_key")
        # A browser can't send a bearer token for a page, but it asks for a password when told to.
        challenge = 'Basic realm="twostroke: the API key is the password"' if scope["path"] == "/" else "Bearer"
        headers = {"www-authenticate": challenge} | id_headers(scope)
        await error_response(error, scope["path"], headers)(scope, receive, send)


def _offered_key(header: bytes, value: bytes) -> bytes | None:
    if header == b"x-api-key":
        return value.strip()
    if header != b"authorization":
        return None
    scheme, _, credentials = value.strip().partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return None
    return credentials.strip() if scheme.lower() == b"bearer" else None
