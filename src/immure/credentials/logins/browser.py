"""Get a login's code from the user's browser: on a loopback port (RFC 8252), or pasted if that is out of reach."""

import base64
import contextlib
import hashlib
import http.server
import os
import queue
import secrets
import shlex
import subprocess
import threading
import urllib.parse
from collections.abc import Callable, Iterator

from immure import system_programs
from immure.credentials.logins import provider
from immure.credentials.logins.provider import Tokens
from immure.credentials.sources import Unavailable
from immure.policy.sections.secrets import Source
from immure.text import clipped

WAIT_SECONDS = 15 * 60

_MAX_LINE = 16 << 10

#: The query with which the provider sent the browser back.
_Answer = dict[str, str]


def log_in(client: Source, say: Callable[[str], None], *, use_browser: bool = True) -> Tokens:
    """Have the user log in, and return the tokens. `say` shows them a line."""
    state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    answers: queue.SimpleQueue[_Answer | None] = queue.SimpleQueue()
    opener = _opener() if use_browser else None
    with contextlib.ExitStack() as listener:
        redirect_uri: str | None = None if opener else client.paste_redirect_uri
        is_listening = redirect_uri is None
        redirect_uri = redirect_uri or listener.enter_context(_listening(client.redirect_uri or "", state, answers.put))
        url = _login_page(client, redirect_uri, state, verifier)
        say("log in at this address, which your browser should now open:" if opener else "open this in any browser:")
        print(f"\n{url}\n", flush=True)
        if opener:
            _open(opener, url)
        if is_listening:
            say("if the browser is on another machine, its last page will not load: paste that page's address here")
        else:
            say("then paste the code that it shows here")
        reading = (state, answers.put, say, is_listening)
        threading.Thread(target=_read_pasted, args=reading, name="immure-login", daemon=True).start()
        try:
            answer = answers.get(timeout=WAIT_SECONDS)
        except queue.Empty:
            raise Unavailable(f"nobody logged in within {WAIT_SECONDS // 60} minutes") from None
    if answer is None:
        raise Unavailable("the input ended before a code was pasted")
    if "code" not in answer:
        raise Unavailable(f"its provider refused: {clipped(answer.get('error_description') or answer['error'], 200)}")
    return provider.redeem(client, answer["code"], verifier, redirect_uri, state)


def _login_page(client: Source, redirect_uri: str, state: str, verifier: str) -> str:
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    query = {
        **client.parameters,
        "response_type": "code",
        "client_id": client.client_id,
        "redirect_uri": redirect_uri,
        **({"scope": " ".join(client.scopes)} if client.scopes else {}),
        "state": state,
        "code_challenge": challenge,
        "code_challenge_method": "S256",
    }
    page = client.authorization_url or ""
    return f"{page}{'&' if '?' in page else '?'}{urllib.parse.urlencode(query)}"


def _opener() -> list[str] | None:
    """Return the command that opens a browser. PATH is not searched, since it may lead to what a workload wrote."""
    chosen = os.environ.get("BROWSER", "").partition(os.pathsep)[0]
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    try:
        name, *arguments = shlex.split(chosen or ("xdg-open" if has_display else ""))
    except ValueError:
        return None
    program = name if os.path.isabs(name) else system_programs.find(name)
    return [program, *arguments] if program and os.access(program, os.X_OK) else None


def _open(opener: list[str], url: str) -> None:
    def run() -> None:
        argv = [each.replace("%s", url) for each in opener] if any("%s" in each for each in opener) else [*opener, url]
        variables, nothing = os.environ | {"PATH": system_programs.SEARCH_PATH}, subprocess.DEVNULL
        with contextlib.suppress(OSError):  # The address is on the screen too.
            subprocess.run(
                argv, cwd="/", env=variables, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
            )

    threading.Thread(target=run, name="immure-login", daemon=True).start()


def _answer_in(url: str, state: str) -> _Answer | None:
    """Return the query of an address that the browser was sent back to, if that belongs to this attempt."""
    answer = dict(urllib.parse.parse_qsl(url.partition("?")[2].partition("#")[0]))
    is_ours = secrets.compare_digest(answer.get("state", "").encode(errors="replace"), state.encode())
    return answer if is_ours and answer.keys() & {"code", "error"} else None


def _read_pasted(
    state: str, deliver: Callable[[_Answer | None], None], say: Callable[[str], None], is_listening: bool
) -> None:
    """Take an address, `CODE#STATE` or a bare code from standard input."""
    # A buffered read that is still waiting when Python exits would abort the process.
    with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        while line := lines.readline(_MAX_LINE):
            text = line.decode("utf-8-sig", "replace").strip()
            code, _, pasted_state = text.partition("#")
            is_code = code and not is_listening and "?" not in text and pasted_state in ("", state)
            if answer := {"code": code} if is_code else _answer_in(text, state):
                deliver(answer)
                return
            if text:
                say("that is cut short, or belongs to another attempt; use the address above, and paste all of it")
    if not is_listening:
        deliver(None)


@contextlib.contextmanager
def _listening(redirect_uri: str, state: str, deliver: Callable[[_Answer], None]) -> Iterator[str]:
    """Listen for the browser's return, and give the address at which it is awaited."""

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            answer = _answer_in(self.path, state)
            page = b"Go back to your terminal.\n" if answer else b"This is not the login that immure is waiting for.\n"
            with contextlib.suppress(OSError):
                self.send_response(200 if answer else 400)
                self.send_header("Content-Type", "text/plain")
                self.send_header("Content-Length", str(len(page)))
                self.end_headers()
                self.wfile.write(page)
            if answer:
                deliver(answer)

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, since the address has the code in it."""

    parts = urllib.parse.urlsplit(redirect_uri)
    try:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", parts.port or 0), Handler)
    except OSError as error:
        problem = f"the browser must come back to port {parts.port}: {error.strerror}"
        raise Unavailable(problem, fix="end the other login that is waiting there") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), name="immure-login", daemon=True).start()
        try:
            yield parts._replace(netloc=f"{parts.hostname}:{server.server_port}").geturl()
        finally:
            server.shutdown()
