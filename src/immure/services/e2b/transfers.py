"""Uploads and downloads. Each file is spooled whole first, so a client that fails leaves no partial file."""

import asyncio
import mmap
import posixpath
import tempfile
import zlib
from collections.abc import AsyncGenerator
from typing import IO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure import text
from immure.services import web
from immure.services.e2b import entry
from immure.services.hosting import service
from immure.services.hosting.hosted import HostedSandbox
from immure.services.web import Refusal

MAX_FILES = 1000
#: Seconds that a client has to read each block of a download, since a key may have few transfers at once.
DOWNLOAD_TIMEOUT = 30.0

_BLOCK = 1 << 20
# These headers stop a browser from showing a workload's file as a page of this server's origin.
_AS_A_DOWNLOAD = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox; default-src 'none'"}


async def _spool(request: Request, hosted: HostedSandbox) -> IO[bytes]:
    await web.at_end(request).enter_async_context(hosted.account.transfers)
    return web.at_end(request).enter_context(tempfile.SpooledTemporaryFile(_BLOCK))


async def download(request: Request) -> Response:
    hosted = await entry.signed_for(request, "read")
    largest = service.of(request).largest_file
    path = hosted.path(request.query_params.get("path", ""))
    spool = await _spool(request, hosted)
    await hosted.perform(hosted.files.read_into(spool.write, path, largest))
    headers = {**_AS_A_DOWNLOAD, "Content-Length": str(spool.tell())}
    return web.Stream(_blocks(spool), "application/octet-stream", headers, DOWNLOAD_TIMEOUT)


async def _blocks(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield block
        await asyncio.sleep(0)


async def upload(request: Request) -> Response:
    hosted = await entry.signed_for(request, "write")
    largest = service.of(request).largest_file
    named = request.query_params.get("path")
    spool = await _spool(request, hosted)
    chunks = _decompressed(request, largest)
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        files = await _parts(request, chunks, named)
    elif named:
        async for chunk in chunks:
            spool.write(chunk)
        files = [(named, spool)]
    else:
        raise Refusal(400, "the query has no `path`")
    return web.answer([await _write(hosted, hosted.path(name), file) for name, file in files])


async def _decompressed(request: Request, largest: int) -> AsyncGenerator[bytes, None]:
    """Yield the request's body, decompressed if it is gzip. `largest` bounds the decompressed size too."""
    if (encoding := request.headers.get("content-encoding", "identity")) not in ("identity", "gzip"):
        raise web.unsupported("this Content-Encoding")
    decompressor = zlib.decompressobj(16 + zlib.MAX_WBITS)
    room = largest
    async for chunk in web.chunks(request, largest):
        if encoding == "identity":
            yield chunk
        while encoding == "gzip" and chunk:
            try:
                block = decompressor.decompress(chunk, _BLOCK)
                chunk = decompressor.unconsumed_tail
            except zlib.error as error:
                raise Refusal(400, f"the body is not gzip: {error}") from None
            if (room := room - len(block)) < 0 or decompressor.unused_data:
                raise Refusal(
                    413, f"a body is one gzip stream, of at most {text.size(largest)}", {"Connection": "close"}
                )
            yield block
            await asyncio.sleep(0)
    if encoding == "gzip" and not decompressor.eof:
        raise Refusal(400, "the body ends in the middle of its gzip stream")


class _Form(MultiPartParser):
    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


async def _parts(
    request: Request, chunks: AsyncGenerator[bytes, None], named: str | None
) -> list[tuple[str, IO[bytes]]]:
    try:
        form = await (parser := _Form(request.headers, chunks, max_files=MAX_FILES, max_fields=0)).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"the form cannot be read: {getattr(error, 'message', error)}") from None
    web.at_end(request).push_async_callback(form.close)
    if not parser.is_whole:
        raise Refusal(400, "the body ends in the middle of its form")
    parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
    if named and len(parts) != 1:
        raise Refusal(400, "with a `path`, the form has one file")
    return [(named or _filename(part), part.file) for part in parts]


def _filename(part: UploadFile) -> str:
    """Undo the escapes that a multipart form uses for three characters."""
    return (part.filename or "").replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")


async def _write(hosted: HostedSandbox, path: str, file: IO[bytes]) -> dict[str, str]:
    if file.seek(0, 2) > _BLOCK:
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    else:
        file.seek(0)
        content = memoryview(file.read())
    await hosted.perform(hosted.files.write(path, content, None))
    return {"name": posixpath.basename(path), "type": "file", "path": path}


ROUTES = [Route("/files", download, methods=["GET"]), Route("/files", upload, methods=["POST"])]
