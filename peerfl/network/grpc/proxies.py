"""The HTTP proxy that the environment names."""

import os
import urllib.request


def _first(*names: str) -> str:
    return next((os.environ[name] for name in names if name in os.environ), "")


def _proxy(host: str) -> str:
    """Its URL, or nothing if there is none for this host."""
    value = _first("grpc_proxy", "https_proxy", "http_proxy")  # gRPC's order
    exceptions = {"no": _first("no_grpc_proxy", "no_proxy")}
    if not value or urllib.request.proxy_bypass_environment(host, exceptions):  # type: ignore[attr-defined]
        return ""
    return value if "://" in value else f"http://{value}"  # gRPC would ignore it otherwise


def options(host: str) -> list[tuple[str, object]]:
    """gRPC's options for a call to this host."""
    proxy = _proxy(host)
    return [("grpc.http_proxy", proxy)] if proxy else [("grpc.enable_http_proxy", 0)]


def note(host: str) -> str:
    """What to add when this host cannot be reached. The URL may hold a password, so is left out."""
    if not (proxy := _proxy(host)):
        return ""
    if proxy.startswith("http://"):
        return "; an HTTP proxy is set here"
    return "; we called directly, since only an http:// proxy can be used"
