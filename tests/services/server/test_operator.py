import json
import os
import threading
from pathlib import Path

from support import eventually, immure, need
from support.servers import Http
from support.serving import KEY, OPERATOR_KEY, fetching, new_key, toml


def test_only_an_operator_can_answer_or_stop_and_the_record_names_the_key(serve, tmp_path):
    need("curl")
    with Http() as site:
        server = serve("-p", toml(tmp_path, "policy", site.grant("api.test", ask=["* /**"]), more="[approvals]"))
        box, viewer, ran = server.create(), new_key("screen", "--role", "viewer"), []
        (client := threading.Thread(target=lambda: ran.append(box.run(fetching(site.url("api.test")))))).start()
        question = eventually(lambda: server.operator("questions", key=viewer).json)[0]["id"]
        for key, status in ((KEY, 403), (viewer, 403), (box.described["envdAccessToken"], 401)):
            assert server.operator(f"questions/{question}", {"approve": True}, key).status == status
            assert server.operator(f"tasks/{box.id}/stop", {}, key).status == status
        assert [server.operator(f"questions/{question}", body).status for body in ({}, {"approve": "yes"})] == [
            400,
            400,
        ]
        assert site.requests == []
        assert [server.operator(f"questions/{question}", {"approve": True}).status for _ in "12"] == [204, 404]
        client.join()
    assert ran[0].output == "hello\n"
    assert [server.operator(f"tasks/{box.id}/stop", {}).status for _ in "12"] == [204, 409]
    named = [each.get("approved_by") or each.get("by") for each in server.record(box.id)]
    assert [who.partition(",")[0] for who in named if who] == ["the key `operator`"] * 2
    assert server.api("GET", f"/sandboxes/{box.id}").status == 404


def test_another_host_or_origin_is_refused(serve):
    server = serve("--name", "Console.example.com")
    own = f"127.0.0.1:{server.port}"
    for host, origin, status in [
        (own, f"http://{own}", 200),
        ("console.example.com", "https://console.example.com", 200),
        ("rebound.test", "http://rebound.test", 403),
        ("localhost.evil.test", "http://localhost.evil.test", 403),
        (own, "http://127.0.0.1:1", 403),
        (own, "null", 403),
    ]:
        assert server.ask("GET", "/", host=host, origin=origin).status == status
        assert server.operator("login", {}, host=host, origin=origin).status == status


def test_a_login_ends_at_logout_and_cannot_renew_itself(server):
    login = server.operator("login", {})
    token = login.json["token"]
    assert "set-cookie" not in login.headers
    assert [
        server.operator(*asked, key=token).status for asked in (["tasks"], ["login", {}], ["logout", {}], ["tasks"])
    ] == [
        200,
        401,
        204,
        401,
    ]
    assert server.operator("tasks", key=OPERATOR_KEY).status == 200


def test_it_shows_a_task_of_the_command_line(serve, project, tmp_path, monkeypatch):
    assert (
        immure("run", "--workspace", "review", "--env", "A=b", "--", "sh", "-c", "echo more >> README").returncode == 0
    )
    monkeypatch.chdir(tmp_path)
    server = serve()
    [task] = server.operator("tasks").json["tasks"]
    assert (task["state"], task["key"], server.operator("tasks?state=running").json["tasks"]) == ("ended", None, [])

    def view(name):
        return server.operator(f"tasks/{task['id']}/{name}").json

    assert "+more" in view("changes")[0]["diff"]
    assert str(project) in json.dumps(view("radius")["sections"])
    first = view("entries?limit=2")
    assert first["entries"] + view(f"entries?start={first['next']}")["entries"] == server.record(task["id"])
    assert view("verification")["state"] == "sealed"
    log = Path(os.environ["IMMURE_HOME"], "tasks", task["id"], "log.jsonl")
    log.write_text(log.read_text().replace("echo more", "echo less"))
    assert view("verification")["state"] == "tampered"
    assert [server.operator(f"tasks/{name}").status for name in ("last", "..", task["id"][:8])] == [404] * 3
