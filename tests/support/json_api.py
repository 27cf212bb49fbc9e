"""Serve the routes of a key broker or a device gateway from a thread of the test."""

import asyncio
import contextlib
import threading

from immure.services import http_server, json_api


@contextlib.contextmanager
def serving(routes, listener, tls=None, **changed_limits):
    is_over = threading.Event()

    async def run():
        limits = json_api.LIMITS._replace(**changed_limits)
        async with http_server.serving(json_api.application(routes), listener, tls, limits):
            await asyncio.to_thread(is_over.wait)

    thread = threading.Thread(target=asyncio.run, args=(run(),))
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
