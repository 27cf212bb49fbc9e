"""Uploads and downloads. Each file is spooled whole first, so a client that fails leaves no partial file."""

import asyncio
import errno
import mmap
import posixpath
import tempfile
import zlib
from collections.abc import AsyncGenerator
from typing import IO

from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure import text
from immure.inside.core.file_details import MAX_ATTRIBUTE_BYTES
from immure.runtime.files import Attributes
from immure.services import web
from immure.services.e2b import entry, users
from immure.services.e2b.filesystem import METADATA
from immure.services.hosting import service
from immure.services.hosting.hosted import HostedSandbox
from immure.services.web import Refusal

MAX_FILES = 1000
#: Seconds that a client has to read each block of a download, since a key may have few transfers at once.
DOWNLOAD_TIMEOUT = 30.0

_BLOCK = 1 << 20
_METADATA_HEADER = "x-metadata-"
#: Linux allows 255 bytes in the name of an extended attribute.
_MAX_KEY = 255 - len(METADATA)
# These headers stop a browser from showing a workload's file as a page of this server's origin.
_AS_A_DOWNLOAD = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox; default-src 'none'"}


async def _spool(request: Request, hosted: HostedSandbox) -> IO[bytes]:
    await web.at_end(request).enter_async_context(hosted.account.transfers)
    return web.at_end(request).enter_context(tempfile.SpooledTemporaryFile(_BLOCK))


async def download(request: Request) -> Response:
    hosted = await entry.signed_for(request, "read")
    caller = await users.caller(request, hosted)
    largest = service.of(request).largest_file
    path = caller.path(request.query_params.get("path", ""))
    spool = await _spool(request, hosted)
    await hosted.perform(caller.files.read_into(spool.write, path, largest))
    headers = {**_AS_A_DOWNLOAD, "Content-Length": str(spool.tell())}
    return web.Stream(_blocks(spool), "application/octet-stream", headers, DOWNLOAD_TIMEOUT)


async def _blocks(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield block
        await asyncio.sleep(0)


async def upload(request: Request) -> Response:
    hosted = await entry.signed_for(request, "write")
    caller = await users.caller(request, hosted)
    metadata = _metadata(request)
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
    return web.answer([await _write(caller, caller.path(name), file, metadata) for name, file in files])


def _metadata(request: Request) -> dict[str, str]:
    """Return the metadata in an upload's headers. Of a repeated key, the first value counts."""
    found: dict[str, str] = {}
    for name, value in request.headers.items():
        if name.startswith(_METADATA_HEADER):
            found.setdefault(name.removeprefix(_METADATA_HEADER), value)
    for key, value in found.items():
        if not (0 < len(key) <= _MAX_KEY and value.isascii() and value.isprintable()):
            raise Refusal(400, f"a key of metadata has 1 to {_MAX_KEY} characters, and its value is printable ASCII")
    if sum(len(METADATA + key + value) for key, value in found.items()) > MAX_ATTRIBUTE_BYTES:
        raise Refusal(400, f"a file's metadata has at most {MAX_ATTRIBUTE_BYTES} bytes, with `{METADATA}` on each key")
    return found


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

    def on_headers_finished(self) -> None:
        """Take a plain field named `file` as a file, since decoding it as text would change its bytes."""
        part = self._current_part
        options = parse_options_header(part.content_disposition)[1]
        if options.get(b"name") == b"file" and b"filename" not in options:
            part.content_disposition = b'form-data; name="file"; filename=""'
        super().on_headers_finished()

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
    if not named and not all(part.filename for part in parts):
        raise Refusal(400, "with no `path`, each file in the form has a name")
    return [(named or _filename(part), part.file) for part in parts]


def _filename(part: UploadFile) -> str:
    """Undo the escapes that a multipart form uses for three characters."""
    return (part.filename or "").replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")


async def _write(caller: users.Caller, path: str, file: IO[bytes], metadata: dict[str, str]) -> dict[str, object]:
    if file.seek(0, 2) > _BLOCK:
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    else:
        file.seek(0)
        content = memoryview(file.read())
    try:
        await caller.hosted.perform(caller.files.write(path, content, None, Attributes(METADATA, metadata)))
    except OSError as error:
        if metadata and error.errno in (errno.ENOTSUP, errno.ENOSYS):
            raise web.unsupported(f"metadata on {path}, where files cannot have extended attributes") from None
        raise
    stored = {"metadata": metadata} if metadata else {}
    return {"name": posixpath.basename(path), "type": "file", "path": path, **stored}


ROUTES = [Route("/files", download, methods=["GET"]), Route("/files", upload, methods=["POST"])]
