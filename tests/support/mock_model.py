r"""A model on loopback that follows a script, for tests that drive real coding agents.

It speaks enough of Anthropic's Messages, OpenAI's Responses and Chat Completions, and Gemini's API, and tells them
apart by the path:

    with MockModel() as model:
        model.script(Write(project / "a.txt", "hello\n"), Shell("echo ran"), final="All done.")
        ...  # Run the agent with `model.url("127.0.0.1", "")` as its base URL.
        assert "ran" in model.results[1] and model.keys == {"the real key"}
"""

import json
import os
from typing import NamedTuple

from support.servers import Http

_KEY_HEADERS = ("x-api-key", "x-goog-api-key", "authorization")
#: Gemini CLI asks a model how hard the prompt is and who speaks next, and asks again until it gets such JSON.
_GEMINI_VERDICTS = {"complexity_reasoning": "", "complexity_score": 1, "reasoning": "", "next_speaker": "user"}


class Call(NamedTuple):
    """A call of a tool by its own name. `arguments` is text for a free-form tool of the Responses API."""

    name: str
    arguments: dict | str

    def among(self, tools):
        return self if self.name in tools else None


class Shell(NamedTuple):
    """A command, for whichever shell tool the agent offers."""

    command: str

    def among(self, tools):
        described = {"command": self.command, "description": "Run a command"}
        calls = [Call(name, described) for name in ("Bash", "bash", "run_shell_command")]
        # Codex has a model call its tools directly, or from JavaScript.
        command = {"cmd": self.command, "yield_time_ms": 30_000}
        calls += [
            Call("exec_command", command),
            Call("exec", f"text(await tools.exec_command({json.dumps(command)}))"),
        ]
        return next((call for call in calls if call.name in tools), None)


class Write(NamedTuple):
    """A new file at an absolute path, for whichever editing tool the agent offers."""

    path: os.PathLike | str
    text: str

    def among(self, tools):
        added = "".join(f"+{line}\n" for line in self.text.splitlines())
        patch = f"*** Begin Patch\n*** Add File: {self.path}\n{added}*** End Patch\n"
        calls = [Call(name, {"file_path": str(self.path), "content": self.text}) for name in ("Write", "write_file")]
        calls += [Call("write", {"filePath": str(self.path), "content": self.text}), Call("apply_patch", patch)]
        calls += [Call("exec", f"text(await tools.apply_patch({json.dumps(patch)}))")]
        return next((call for call in calls if call.name in tools), None)


class MockModel(Http):
    """Takes the options of `Http`, such as `tls` and `port`. `other` answers the requests that are not for a model."""

    def __init__(self, other=lambda request: (404, {}, b"{}"), **options):
        self._other = other
        self.script()
        super().__init__(self._answer, **options)

    def script(self, *steps, final="All done."):
        """Make these tool calls, one in each turn, and then say `final`. A request with no tools gets `final` too."""
        stem = os.urandom(4).hex()
        self._steps = {f"call_{stem}_{number}": step for number, step in enumerate(steps)}
        self._final, self._results = final, {}

    @property
    def results(self):
        """What the agent has reported of each of the script's calls so far, as JSON text."""
        return [self._results[each] for each in self._steps if each in self._results]

    @property
    def keys(self):
        """Every credential that a request has carried, without `Bearer`."""
        sent = (request.headers.get(name) for request in self.requests for name in _KEY_HEADERS)
        return {value.removeprefix("Bearer ") for value in sent if value}

    def has_heard(self, text):
        """Whether this text has been anywhere in a request: a prompt, the instructions or a tool's result."""
        spellings = [json.dumps(text, ensure_ascii=each)[1:-1].encode() for each in (False, True)]
        return any(each in request.body for request in self.requests for each in spellings)

    def _answer(self, request):
        path = request.target.partition("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return _json({"input_tokens": 10, "totalTokens": 10})
        if "upgrade" in request.headers:  # Codex tries a WebSocket first, and this status makes it fall back at once.
            return 426, {}, b""
        dialect = next((each for ending, each in _DIALECTS.items() if path.endswith(ending)), None)
        if request.method != "POST" or dialect is None:
            return self._other(request)
        asked = json.loads(request.body)
        asked["stream"] = asked.get("stream") or path.endswith(":streamGenerateContent")
        call_id, reply = self._next_turn(asked)
        if asked.get("generationConfig", {}).get("responseMimeType") == "application/json":
            reply = json.dumps(_GEMINI_VERDICTS)
        return dialect(asked, call_id, reply)

    def _next_turn(self, asked):
        """Return the id and the call of the first step that has no result yet, or else no id and the final text."""
        for table in _tables(asked):
            call = table.get("tool_use_id") or table.get("tool_call_id")
            if "output" in table or "response" in table:
                call = table.get("call_id") or table.get("id")
            for each in self._steps:
                if isinstance(call, str) and call.endswith(each):
                    self._results[each] = json.dumps(table)
        offered = [table["tools"] for table in _tables(asked) if "tools" in table]
        tools = {table["name"] for table in _tables(offered) if isinstance(table.get("name"), str)}
        if "exec_command(args" not in json.dumps(offered):  # Codex offers an empty `exec` when it asks for a title.
            tools.discard("exec")
        waiting = next((each for each in self._steps if each not in self._results), None)
        call = waiting and self._steps[waiting].among(tools)
        return (waiting, call) if call else (None, self._final)


def _tables(data):
    if isinstance(data, dict):
        yield data
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _tables(each)


def _json(data):
    return 200, {"Content-Type": "application/json"}, json.dumps(data).encode()


def _stream(events, end=""):
    lines = [
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n" for each in events
    ]
    return 200, {"Content-Type": "text/event-stream"}, "".join([*lines, end]).encode()


def _messages(asked, call_id, reply):
    if call_id:
        block = {"type": "tool_use", "id": call_id, "name": reply.name, "input": reply.arguments}
        empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        block = {"type": "text", "text": reply}
        empty, delta = {"text": ""}, {"type": "text_delta", "text": reply}
    end = {"stop_reason": "tool_use" if call_id else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": 10, "output_tokens": 10}
    message = {"type": "message", "id": _new_id("msg"), "role": "assistant", "model": asked["model"], "usage": usage}
    if not asked["stream"]:
        return _json({**message, "content": [block], **end})
    return _stream(
        [
            {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": block | empty},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": end, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def _responses(asked, call_id, reply):
    item = {"id": _new_id("item"), "status": "completed"}
    deltas = []
    if not call_id:
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        item |= {"type": "message", "role": "assistant", "content": content}
        deltas = [{"type": "response.output_text.delta", "item_id": item["id"], "content_index": 0, "delta": reply}]
    elif isinstance(reply.arguments, str):
        item |= {"type": "custom_tool_call", "call_id": call_id, "name": reply.name, "input": reply.arguments}
    else:
        item |= {"type": "function_call", "call_id": call_id, "name": reply.name}
        item["arguments"] = json.dumps(reply.arguments)
    usage = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
    response = {"id": _new_id("resp"), "object": "response", "created_at": 1, "model": asked["model"]}
    whole = {**response, "status": "completed", "output": [item], "usage": usage}
    if not asked["stream"]:
        return _json(whole)
    return _stream(
        [
            {"type": "response.created", "response": response},
            {
                "type": "response.output_item.added",
                "output_index": 0,
                "item": item | ({"content": []} if deltas else {}),
            },
            *deltas,
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ]
    )


def _chat(asked, call_id, reply):
    message = {"role": "assistant", "content": None if call_id else reply}
    if call_id:
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        message["tool_calls"] = [{"index": 0, "id": call_id, "type": "function", "function": function}]
    end = {"index": 0, "finish_reason": "tool_calls" if call_id else "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
    head = {"id": _new_id("chat"), "object": "chat.completion", "created": 1, "model": asked["model"]}
    if not asked["stream"]:
        return _json({**head, "choices": [{**end, "message": message}], "usage": usage})
    head["object"] += ".chunk"
    chunks = [
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{**end, "delta": {}}], "usage": usage},
    ]
    return _stream(chunks, end="data: [DONE]\n\n")


def _gemini(asked, call_id, reply):
    part = (
        {"functionCall": {"id": call_id, "name": reply.name, "args": reply.arguments}} if call_id else {"text": reply}
    )
    answer = {
        "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 10, "totalTokenCount": 20},
    }
    return _stream([answer]) if asked["stream"] else _json(answer)


def _new_id(kind):
    return f"{kind}_{os.urandom(8).hex()}"


#: Each API, by how the path of its requests ends.
_DIALECTS = {
    "/messages": _messages,
    "/responses": _responses,
    "/chat/completions": _chat,
    ":generateContent": _gemini,
    ":streamGenerateContent": _gemini,
}
