"""Makes each test, and each request that the program serves, an actor of its own.

Two of them that make the same call are unrelated, and neither repeats the other.
"""

from functools import wraps
from types import ModuleType
from typing import Any

from specaudit.recorder import actors
from specaudit.recorder.patches import Patches


def _serve(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with actors.acting_as("request"):
        return original(*args, **kwargs)


async def _serve_async(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with actors.acting_as("request"):
        return await original(*args, **kwargs)


def tap_http_server(patches: Patches, module: ModuleType) -> None:
    """The standard library's server."""
    patches.around(module.BaseHTTPRequestHandler, "handle_one_request", _serve)


def tap_flask(patches: Patches, module: ModuleType) -> None:
    """Flask, under any server."""
    patches.around(module.Flask, "wsgi_app", _serve)


def tap_django(patches: Patches, module: ModuleType) -> None:
    """Django, under WSGI or ASGI."""
    patches.around(module.BaseHandler, "get_response", _serve)
    patches.around(module.BaseHandler, "get_response_async", _serve_async)


def tap_starlette(patches: Patches, module: ModuleType) -> None:
    """Starlette and FastAPI."""

    original = module.Starlette.__call__

    # With its true signature: uvicorn tells an app from a factory by calling it with nothing.
    @wraps(original)
    async def call(app: Any, scope: Any, receive: Any, send: Any) -> Any:
        if patches.active and scope.get("type") != "lifespan":
            return await _serve_async(original, app, scope, receive, send)
        return await original(app, scope, receive, send)

    patches.put(module.Starlette, "__call__", call)


def tap_aiohttp_server(patches: Patches, module: ModuleType) -> None:
    """aiohttp's server."""
    patches.around(module.Application, "_handle", _serve_async)


def tap_unittest(patches: Patches, module: ModuleType) -> None:
    """unittest's tests. The pytest plugin does the same for pytest's."""

    def run(original: Any, case: Any, *args: Any, **kwargs: Any) -> Any:
        with actors.acting_as("test", case.id()):
            return original(case, *args, **kwargs)

    patches.around(module.TestCase, "run", run)
