"""The playground's files. They are the same for every server, and hold no data, so they need no key."""

from pathlib import Path

from fastapi import Request, Response

# `mimetypes` depends on the machine's settings, and browsers refuse a JavaScript module with the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": (file.read_bytes(), media_type)
    for file in Path(__file__).parent.iterdir()
    if (media_type := _MEDIA_TYPES.get(file.suffix))
}


async def send_file(http: Request) -> Response:
    content, media_type = FILES[http.scope["path"]]
    return Response(content, headers=_HEADERS, media_type=media_type)
