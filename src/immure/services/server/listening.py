"""Run the E2B server and the console until a signal, and save every sandbox before the process exits."""

import asyncio
import functools
import resource
import shlex
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from immure.services import http_server, web
from immure.services.hosting.service import Service
from immure.services.previews import resolving
from immure.services.previews.certificates import LocalCertificates
from immure.services.previews.names import Site
from immure.services.previews.routing import Previews
from immure.services.server.app import App
from immure.walls import launcher

# The SDKs keep an idle connection for 300 s. If the server closed it sooner, their next request could fail.
_LIMITS = http_server.Limits(connections=16_384, connections_per_address=16_384, request_timeout=30, idle_timeout=330)
# Starting a sandbox can wait for a person or a registry, and must not hold up other tenants.
_THREADS = 512


def serve(
    service: Service,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    site: Site,
    ready: Callable[[list[str]], None],
) -> None:
    """Serve until SIGTERM, SIGINT or SIGHUP. On return, every sandbox is saved and its record is sealed.

    `ready` is given the lines with which a shell's programs can reach previews.
    """
    needs_tls, lines = tls is not None, []
    if site.is_local:
        certificates = LocalCertificates()
        tls, lines = certificates.context(tls), _shell_lines(certificates)
    app = Previews(App(service), service, site)
    launcher.current()  # The launcher starts first, so that sandboxes keep the usual limit on descriptors.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "immure-server"))
        async with web.running(service.maintain()) as maintenance:
            async with http_server.serving(app, listener, tls, _LIMITS, needs_tls=needs_tls) as server:
                announce = functools.partial(ready, lines)
                await http_server.until_signalled(announce, lambda: not (server.done() or maintenance.done()))
                await service.builds.close()
                await service.fleet.close()
            if maintenance.done():
                maintenance.result()

    asyncio.run(run())


def _shell_lines(certificates: LocalCertificates) -> list[str]:
    lines = [f"export {name}={shlex.quote(value)}" for name, value in certificates.variables().items()]
    return lines if resolving.is_built_in() else [*lines, f". {shlex.quote(resolving.write_script())}"]
