"""What a sandbox's page can and cannot do in a real browser."""

import ssl

import pytest
from playwright.sync_api import expect, sync_playwright
from support import need
from support.island import is_an_island
from support.previews import Preview
from support.servers import Authority
from support.serving import OPERATOR_KEY

assert is_an_island()
expect.set_options(timeout=20_000)

FETCH = """([url, options]) => fetch(url, options).then(answer => answer.status, () => "blocked")"""
GREETING = """url => new Promise(done => {
    Object.assign(new WebSocket(url), { onmessage: event => done(event.data), onerror: () => done("refused") })
})"""
REGISTER = """navigator.serviceWorker.register("/worker.js").then(() => true, () => false)"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        options = ["--host-resolver-rules=MAP *.previews.test 127.0.0.1", "--ignore-certificate-errors"]
        browser = playwright.chromium.launch(executable_path=need("chromium"), chromium_sandbox=False, args=options)
        yield browser.new_page()


def test_a_page_cannot_use_the_consoles_login(page, serve):
    server = serve()
    preview = Preview(server.create())
    page.goto(server.url)
    page.keyboard.type(OPERATOR_KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_text(preview.box.id).first).to_be_visible()
    login = page.evaluate("JSON.parse(Object.values(sessionStorage)[0]).token")
    request = [f"{server.url}/operator/tasks", {"headers": {"Authorization": f"Bearer {login}"}}]
    assert page.evaluate(FETCH, request) == 200

    page.goto(f"http://{preview.host}/page")
    assert page.title() == "inside"
    assert page.evaluate("[sessionStorage.length, localStorage.length, document.cookie]") == [0, 0, ""]
    assert page.evaluate(FETCH, request) == "blocked"
    assert page.evaluate(FETCH, [f"{server.url}/sandboxes", {}]) == "blocked"
    assert page.evaluate("fetch('/operator/tasks').then(answer => answer.json())")["path"] == "/operator/tasks"
    assert (page.evaluate(GREETING, f"ws://{preview.host}/socket"), page.evaluate(REGISTER)) == ("hello", True)


@pytest.mark.parametrize("has_domain", [False, True])
def test_a_page_cannot_use_another_previews_token(page, serve, tmp_path, has_domain):
    authority = Authority(tmp_path)
    options = ("--domain", "previews.test", "--tls-cert", authority.issue("localhost"))
    server = serve(*options, tls=ssl.create_default_context(cafile=authority.path)) if has_domain else serve()
    ours, theirs = (Preview(server.create(network={"allowPublicTraffic": False})) for _ in range(2))
    secure = "s" if has_domain else ""
    assert page.goto(f"http{secure}://{ours.host}/page").status == 403
    for each in (theirs, ours):
        page.goto(f"http{secure}://{each.host}/page?e2b-traffic-access-token={each.token}")
        assert (page.title(), page.url) == ("inside", f"http{secure}://{each.host}/page")
    assert ours.token not in page.evaluate("fetch('/').then(answer => answer.text())") + page.evaluate(
        "document.cookie"
    )
    assert page.evaluate(REGISTER) is False

    def reach(preview):
        url = f"http{secure}://{preview.host}/"
        with page.expect_response(url) as seen:
            page.evaluate(FETCH, [url, {"mode": "no-cors", "credentials": "include"}])
        return seen.value.status, page.evaluate(GREETING, f"ws{secure}://{preview.host}/socket")

    assert (reach(ours), reach(theirs)) == ((200, "hello"), (403, "refused"))
