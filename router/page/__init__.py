"""The page at /, served as one document."""

import base64
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse


def page_response() -> HTMLResponse:
    folder = resources.files(__name__)
    html, style, script = (folder.joinpath(name).read_text("utf-8") for name in ("index.html", "page.css", "page.js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    # Model output is only ever set as text. Should that fail, the policy still lets nothing else run or load.
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"content-security-policy": policy})


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
