"""The console in a real browser. Set SCREENSHOTS to a folder to keep a picture of each page."""

import os
import subprocess
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from support import IMMURE, immure, need
from support.island import is_an_island
from support.servers import Http
from support.serving import KEY, OPERATOR_KEY, toml

from immure import Task

assert is_an_island()
expect.set_options(timeout=20_000)

SCREENSHOTS = os.environ.get("SCREENSHOTS")
MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), chromium_sandbox=False)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1100, "height": 760}) as context:
        page, faults, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda request: asked.append(request.url))
        yield page
    assert (faults, [url for url in asked if not url.startswith("http://127.0.0.1:")]) == ([], [])


def look(page, name):
    """It must also fit a phone."""
    for size, width in (("phone", 360), ("desk", 1100)):
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if SCREENSHOTS:
            page.screenshot(path=f"{SCREENSHOTS}/{name}-{size}.png")


def press(page, text):
    """Reach it with Tab alone, and press Enter."""
    expect(page.locator("a, button:enabled", has_text=text).locator("visible=true").first).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.closest('a, button')?.textContent ?? ''").startswith(text):
            return page.keyboard.press("Enter")
    raise AssertionError(f"the keyboard cannot reach {text}")


def log_in(page, server, key=OPERATOR_KEY):
    page.goto(server.url)
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def test_from_a_denial_to_an_approval_to_success_by_keyboard(page, serve, tmp_path, project):
    with Http() as site:
        head = "agent = 'release-bot'\npurpose = 'Fix the failing test and open a pull request'\n[approvals]\n"
        policy = toml(tmp_path, "policy", site.grant("api.example.com", ask=["POST /repos/*/pulls"]), more=head)
        pulls = site.url("api.example.com", "/repos/app/pulls")
        (project / "agent.sh").write_text(
            f"curl -s http://paste.example.net/\necho fixed >> README\n"
            f'until curl -sf -d \'{{"title": "Fix the test"}}\' {pulls}; do :; done'
        )
        server = serve()
        log_in(page, server, KEY)
        expect(page.get_by_role("alert")).to_contain_text("has the role `tenant`")
        look(page, "login")
        log_in(page, server)
        server.create().run("python3 --version")
        command = [*IMMURE, "run", "-p", policy, "--workspace", "review", "--time", "2m", "--", "sh", "agent.sh"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as run:
            try:
                expect(page.locator("#waiting")).to_have_text("1")
                expect(page.locator("tr", has_text="release-bot")).to_contain_text("running")
                look(page, "tasks")
                press(page, "Approvals")
                expect(page.locator("article")).to_contain_text("Fix the test")
                press(page, "Deny")
                expect(page.locator("article")).to_have_count(2)
                assert site.requests == []
                look(page, "approvals")
                page.locator("article").nth(1).get_by_role("link").focus()
                press(page, "Approve once")
                assert (run.communicate(timeout=60)[0], len(site.requests)) == ("hello\n", 1)
            finally:
                run.terminate()
    page.locator("article").first.get_by_role("link").press("Enter")
    expect(page.locator("#verification")).to_contain_text("sealed")
    expect(page.locator("[data-decision=deny]").first).to_contain_text("paste.example.net")
    expect(page.locator(".timeline")).to_contain_text("approved by the key `operator`")
    page.set_viewport_size({"width": 1100, "height": 760})
    look(page, "timeline")
    press(page, "Denials")
    expect(page.locator(".timeline li")).to_have_count(4)
    look(page, "denials")
    press(page, "Blast radius")
    expect(page.locator(".card", has_text="Data can go to")).to_contain_text("api.example.com")
    look(page, "radius")
    press(page, "Held changes")
    expect(page.locator(".diff .added").last).to_have_text("+fixed")
    look(page, "changes")


def test_the_arguments_are_shown_exactly(page, serve):
    given = {"account": 1234567890123456789, "ratio": 1.0, "order": {"b": 1, "2": 2, "1": 3}, "note": "a\u3164\u202eb"}
    shown = ["1234567890123456789", "1.0", '{\n "b": 1,\n "2": 2,\n "1": 3\n}', '"a\\u3164\\u202eb"']
    log_in(page, serve())
    with Task({"approvals": {}, "tools": {"pay": {"operation": "write", "ask": True}}}) as task:
        ran = []
        pay = task.tool(lambda **arguments: ran.append(arguments), name="pay")
        (caller := threading.Thread(target=pay, kwargs=given)).start()
        press(page, "Approvals")
        expect(page.locator(".arguments pre")).to_have_count(len(shown))
        assert page.locator(".arguments pre").all_text_contents() == shown
        press(page, "Approve once")
        caller.join()
    assert ran == [given]
    page.locator("article").get_by_role("link").press("Enter")
    expect(page.locator(".timeline")).to_contain_text("1234567890123456789")


def test_a_workloads_text_stays_text_and_the_stop_button_stops(page, serve, project):
    immure("run", "--workspace", "review", "--", "sh", "-c", f"echo '{MARKUP}\u202e' > '<b>name'")
    server = serve()
    box = server.create()
    box.run(f": '{MARKUP}\u202e'")
    log_in(page, server)
    earlier = server.operator("tasks").json["tasks"][-1]["id"]
    for place in ("tasks", f"tasks/{earlier}/changes", f"tasks/{box.id}"):
        expect(page.locator("#logout")).to_be_visible()
        page.goto(f"{server.url}/#/{place}")
        expect(page.locator("main")).to_contain_text(f"{MARKUP}\\u")
        assert (page.locator("main :is(img, script, b)").count(), "\u202e" in page.content()) == (0, False)
    press(page, "Stop")
    look(page, "stop")
    assert box.run("true").exit_code == 0
    press(page, "Stop now")
    expect(page.locator("dl")).to_contain_text("stopped")
    assert box.run("true").error["code"] == "unavailable"
    press(page, "Log out")
    expect(page.get_by_role("heading")).to_have_text("Log in")
