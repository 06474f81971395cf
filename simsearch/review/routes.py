"""The page's addresses, and the checks that keep other sites and other users out of them."""

import secrets
import tempfile
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route

from simsearch.review.session import Session
from simsearch.tables.sheets import write_sheet

_PAGE = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    "pair.js": ("pair.js", "text/javascript"),
    "icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_HISTORY_ROWS = 50

Endpoint = Callable[[Request], Awaitable[Response]]


def _guard(token: str) -> Middleware:
    async def check(request: Request, proceed: RequestResponseEndpoint) -> Response:
        ours = f"http://{request.headers['host']}"
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        if request.headers.get("origin", ours) != ours:
            response: Response = PlainTextResponse("Other sites may not use this review.", 403)
        elif not secrets.compare_digest(given.encode(), token.encode()):
            response = PlainTextResponse("Open the whole address that simsearch printed when it started.", 403)
        else:
            response = await proceed(request)
        response.headers.update(_HEADERS)
        return response

    return Middleware(BaseHTTPMiddleware, dispatch=check)


def _call(action: Callable[[Any], Any]) -> Endpoint:
    """Answer with what `action` makes of a request's parameters, or with its error for the page to show."""

    async def endpoint(request: Request) -> Response:
        try:
            result = await run_in_threadpool(action, request.query_params)
        except KeyError as error:
            return JSONResponse({"error": f"the request lacks {error}"}, 400)
        except (ValueError, OSError) as error:
            return JSONResponse({"error": str(error)}, 500 if isinstance(error, OSError) else 400)
        return result if isinstance(result, Response) else JSONResponse(result)

    return endpoint


def make_app(session: Session, token: str, finish: Callable[[], None]) -> Starlette:
    def static(name: str, kind: str) -> Endpoint:
        content = files("simsearch.review").joinpath("page", name).read_bytes()
        return _call(lambda _: Response(content, media_type=kind))

    def download(_: object) -> Response:
        with tempfile.TemporaryDirectory() as folder:
            write_sheet(session.result(), path := Path(folder, "result.csv"))
            return Response(path.read_bytes(), media_type="text/csv", headers={"Content-Disposition": "attachment"})

    def history(given: Any) -> dict[str, Any]:
        return session.history(given.get("label") or None, max(0, int(given.get("start", 0))), _HISTORY_ROWS)

    routes = [
        *(Route(f"/{path}", static(*file)) for path, file in _PAGE.items()),
        Route("/state", _call(lambda _: session.state())),
        Route("/history", _call(history)),
        Route("/download", _call(download)),
        Route("/answer", _call(lambda given: session.answer(given["key"], given["label"])), methods=["POST"]),
        Route("/undo", _call(lambda _: session.undo()), methods=["POST"]),
        Route("/stage", _call(lambda given: session.set_stage(given["auditing"] == "true")), methods=["POST"]),
        Route("/finish", _call(lambda _: JSONResponse({}, background=BackgroundTask(finish))), methods=["POST"]),
    ]
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False)
    return Starlette(routes=[Mount(f"/{token}", routes=routes)], middleware=[hosts, _guard(token)])
