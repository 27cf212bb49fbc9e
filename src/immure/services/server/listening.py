"""Run the E2B server and the console until a signal, and end every sandbox before the process exits."""

import asyncio
import resource
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from immure.services import http_server, web
from immure.services.hosting.service import Service
from immure.services.server.app import App
from immure.walls import launcher

# The SDKs keep an idle connection for 300 s. If the server closed it sooner, their next request could fail.
_LIMITS = http_server.Limits(connections=16_384, connections_per_address=16_384, request_timeout=30, idle_timeout=330)
# Starting a sandbox can wait for a person or a registry, and must not hold up other tenants.
_THREADS = 512


def serve(service: Service, listener: socket.socket, tls: ssl.SSLContext | None, ready: Callable[[], None]) -> None:
    """Serve until SIGTERM, SIGINT or SIGHUP. On return, every sandbox has ended and its record is sealed."""
    launcher.current()  # The launcher starts first, so that sandboxes keep the usual limit on descriptors.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "immure-server"))
        async with web.running(service.fleet.maintain()) as maintenance:
            async with http_server.serving(App(service), listener, tls, _LIMITS) as server:
                await http_server.until_signalled(ready, lambda: not (server.done() or maintenance.done()))
                await service.fleet.close()
            if maintenance.done():
                maintenance.result()

    asyncio.run(run())
