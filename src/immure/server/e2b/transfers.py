"""Files in and out. Each is whole in a temporary file before it goes on, so a client that fails spoils nothing."""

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
from immure.server import service, web
from immure.server.e2b import entry
from immure.server.hosted import Hosted
from immure.server.web import Refusal

MOST_FILES = 1000
#: Seconds that a client has for each block of a download. Its key has few turns.
READING_PATIENCE = 30.0

_BLOCK = 1 << 20
# What a workload wrote is never a page of this origin's.
_AS_A_DOWNLOAD = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox; default-src 'none'"}


async def _spool(request: Request, hosted: Hosted) -> IO[bytes]:
    await web.at_end(request).enter_async_context(hosted.account.transfers)
    return web.at_end(request).enter_context(tempfile.SpooledTemporaryFile(_BLOCK))


async def download(request: Request) -> Response:
    hosted, largest = await entry.signed_for(request, "read"), service.of(request).largest_file
    path, spool = hosted.path(request.query_params.get("path", "")), await _spool(request, hosted)
    await hosted.errand(hosted.files.read_into(spool.write, path, largest))
    headers = {**_AS_A_DOWNLOAD, "Content-Length": str(spool.tell())}
    return web.Stream(_blocks(spool), "application/octet-stream", headers, READING_PATIENCE)


async def _blocks(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield block
        await asyncio.sleep(0)


async def upload(request: Request) -> Response:
    hosted, largest = await entry.signed_for(request, "write"), service.of(request).largest_file
    named, spool = request.query_params.get("path"), await _spool(request, hosted)
    pieces = _plain(request, largest)
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        files = await _parts(request, pieces, named)
    elif named:
        async for piece in pieces:
            spool.write(piece)
        files = [(named, spool)]
    else:
        raise Refusal(400, "the query has no `path`")
    return web.answer([await _write(hosted, hosted.path(name), file) for name, file in files])


async def _plain(request: Request, largest: int) -> AsyncGenerator[bytes, None]:
    """The limit is on what it unpacks to."""
    if (encoding := request.headers.get("content-encoding", "identity")) not in ("identity", "gzip"):
        raise web.unsupported("this Content-Encoding")
    unpacker, room = zlib.decompressobj(16 + zlib.MAX_WBITS), largest
    async for piece in web.pieces(request, largest):
        if encoding == "identity":
            yield piece
        while encoding == "gzip" and piece:
            try:
                block, piece = unpacker.decompress(piece, _BLOCK), unpacker.unconsumed_tail
            except zlib.error as error:
                raise Refusal(400, f"the body is not gzip: {error}") from None
            if (room := room - len(block)) < 0 or unpacker.unused_data:
                raise Refusal(
                    413, f"a body is one gzip stream, of at most {text.size(largest)}", {"Connection": "close"}
                )
            yield block
            await asyncio.sleep(0)
    if encoding == "gzip" and not unpacker.eof:
        raise Refusal(400, "the body ends in the middle of its gzip stream")


class _Form(MultiPartParser):
    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


async def _parts(
    request: Request, pieces: AsyncGenerator[bytes, None], named: str | None
) -> list[tuple[str, IO[bytes]]]:
    try:
        form = await (parser := _Form(request.headers, pieces, max_files=MOST_FILES, max_fields=0)).parse()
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
    """A form spells three characters out."""
    return (part.filename or "").replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")


async def _write(hosted: Hosted, path: str, file: IO[bytes]) -> dict[str, str]:
    if file.seek(0, 2) > _BLOCK:
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    else:
        file.seek(0)
        content = memoryview(file.read())
    await hosted.errand(hosted.files.write(path, content, None))
    return {"name": posixpath.basename(path), "type": "file", "path": path}


ROUTES = [Route("/files", download, methods=["GET"]), Route("/files", upload, methods=["POST"])]
