"""Only HTTP requests that read are sent. Any other is skipped, and listed.

The common libraries get an empty "200 OK" in its place, so that the script goes on. Below them, the
sockets refuse a write from a library that we do not know. Native code, and protocols other than
HTTP, cannot be seen from here.
"""

import http.client
import io
import re
import socket
import ssl
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from unittest.mock import AsyncMock, MagicMock
from urllib.parse import urlsplit

from wrapt import register_post_import_hook

from helpers.guards.switch import Guard, RefusedError, Stock, unguarded, wrap, wrap_on_import
from helpers.guards.trackers import Inert

_READS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")  # CONNECT opens a proxy's tunnel.
# The Hub's file sizes, and logging in to Google's and Microsoft's storage.
_READS_BY_POST = re.compile(
    r"/api/(models|datasets|spaces|buckets)/.+/paths-info(/|$)|^https://oauth2\.googleapis\.com/token$"
    r"|^https://login\.microsoftonline\.com/[^/]+/oauth2/v2\.0/token$"
)
_REQUEST_LINE = re.compile(rb"([A-Z-]+) (\S+) HTTP/\d\.\d\r\n")
_in_hub_call: ContextVar[bool] = ContextVar("in_hub_call", default=False)


class _HubCallSkipped(BaseException):
    """Ends a call of the Hub's client, which could not use an empty answer.

    It is no `Exception`, so that the client does not catch it and try again.
    """


def wrap_network() -> None:
    wrap(http.client.HTTPConnection, "putrequest", _start_request)
    wrap(socket.socket, "send sendall", _send)
    wrap(ssl.SSLSocket, "send write", _send)
    wrap(ssl.SSLObject, "write", _send)  # Encrypts for asyncio.
    wrap_on_import(
        {
            "urllib3": {"HTTPConnectionPool.urlopen": _urllib3_request},
            "aiohttp": {"ClientSession._request": _aiohttp_request},
            "botocore.client": {"BaseClient._make_api_call": _call_aws},
            # Xet downloads from native code, past the overlay.
            "huggingface_hub.file_download": {"is_xet_available": lambda *_: False},
        }
    )
    register_post_import_hook(_wrap_httpx, "httpx")
    register_post_import_hook(_wrap_httpx, "httpx2")
    register_post_import_hook(_wrap_hub, "huggingface_hub.hf_api")


def _is_read(method: str, url: str) -> bool:
    if "/xet-write-token" in url:  # With that token, native code would upload.
        return False
    by_post = method.upper() == "POST" and _READS_BY_POST.search(url.partition("?")[0])
    return method.upper() in _READS or bool(by_post)


def _skips(guard: Guard, method: str, url: str) -> bool:
    """Decide whether to skip a request, and list it if so."""
    if _is_read(method, url):
        return False
    # A report may be shared, and a password or a token can be anywhere but in the host. A webhook
    # has its secret in a long part of the path.
    parts = urlsplit(url)
    path = re.sub(r"[\w:-]{24,}", "...", parts.path)
    guard.skip("request", f"{method.upper()} {parts.netloc.rpartition('@')[2]}{path}")
    if _in_hub_call.get():
        raise _HubCallSkipped
    return True


def _send(guard: Guard, stock: Stock, connection: object, data: bytes, *args: object) -> object:
    """Refuse data that starts an HTTP request which is not a read."""
    if line := _REQUEST_LINE.match(start := bytes(memoryview(data)[:8192])):
        method, path = (part.decode("latin-1") for part in line.groups())
        host = re.search(rb"(?i)\r\nhost: *(\S+)", start)
        url = path if "://" in path else f"https://{host[1].decode() if host else ''}{path}"
        if _skips(guard, method, url):
            raise RefusedError(f"the request {guard.skipped[-1][1]}")
    return stock(connection, data, *args)


class _Nowhere:
    """A socket that drops what is sent, and answers "200 OK"."""

    def makefile(self, *_: object, **__: object) -> io.BytesIO:
        return io.BytesIO(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")

    def __getattr__(self, _name: str) -> Callable[..., None]:
        return lambda *_: None


def _start_request(
    guard: Guard,
    stock: Stock,
    connection: Any,
    method: str,
    url: str,
    *args: object,
    **kwargs: object,
) -> None:
    """Skip a request of `http.client`, and so of `urllib`, by swapping its socket."""
    scheme = "https" if connection.default_port == 443 else "http"
    port = "" if connection.port == connection.default_port else f":{connection.port}"
    if _skips(guard, method, url if "://" in url else f"{scheme}://{connection.host}{port}{url}"):
        connection.close()
        connection.sock = _Nowhere()
    stock(connection, method, url, *args, **kwargs)


def _urllib3_request(
    guard: Guard, stock: Stock, pool: Any, method: str, url: str, *args: object, **kwargs: object
) -> object:
    """Skip a request of `requests` before it connects, which would fail on a machine offline."""
    port = "" if pool.port in (None, 80, 443) else f":{pool.port}"
    if _skips(guard, method, url if "://" in url else f"{pool.scheme}://{pool.host}{port}{url}"):
        response, preload = sys.modules["urllib3"].HTTPResponse, kwargs.get("preload_content", True)
        return response(io.BytesIO(b"{}"), status=200, preload_content=preload)
    return stock(pool, method, url, *args, **kwargs)


def _wrap_httpx(httpx: ModuleType) -> None:
    # A read goes on unguarded: over HTTP/2, the sockets could not tell that it is one.
    def send(guard: Guard, stock: Stock, transport: object, request: Any) -> object:
        if _skips(guard, request.method, str(request.url)):
            return httpx.Response(200, json={})
        with unguarded():
            return stock(transport, request)

    async def send_async(guard: Guard, stock: Stock, transport: object, request: Any) -> object:
        if _skips(guard, request.method, str(request.url)):
            return httpx.Response(200, json={})
        with unguarded():
            return await stock(transport, request)

    wrap(httpx.HTTPTransport, "handle_request", send)
    wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


async def _aiohttp_request(
    guard: Guard, stock: Stock, session: object, method: str, url: object, **kwargs: object
) -> object:
    if not _skips(guard, method, str(url)):
        return await stock(session, method, url, **kwargs)
    response = MagicMock(status=200, ok=True, headers={}, wait_for_close=AsyncMock())
    for name, answer in (("read", b"{}"), ("text", "{}"), ("json", {})):
        setattr(response, name, AsyncMock(return_value=answer))
    response.__aenter__.return_value, response.__aexit__.return_value = response, False
    return response


def _call_aws(guard: Guard, stock: Stock, client: Any, operation: str, *args: object) -> object:
    """Skip a call of boto3 by its name, since many of AWS's reads are sent as a POST."""
    if operation.startswith(("Get", "Head", "List", "Describe", "Assume")):
        with unguarded():
            return stock(client, operation, *args)
    guard.skip("request", f"{operation} of {client.meta.service_model.service_name}")
    return defaultdict(Inert)


def _wrap_hub(hf_api: ModuleType) -> None:
    methods = vars(hf_api.HfApi).items()
    names = " ".join(name for name, value in methods if callable(value) and name[0] != "_")
    wrap(hf_api.HfApi, names, _call_hub)
    wrap(hf_api, names, _call_hub)  # The same methods, bound to the default client.


def _call_hub(_guard: Guard, stock: Stock, /, *args: object, **kwargs: object) -> object:
    """Run a call of the Hub's client up to its first request that is not a read."""
    if _in_hub_call.get():
        return stock(*args, **kwargs)
    token = _in_hub_call.set(True)
    try:
        return stock(*args, **kwargs)
    except _HubCallSkipped:
        return Inert()
    finally:
        _in_hub_call.reset(token)
