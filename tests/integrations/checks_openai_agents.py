"""test_frameworks.py runs this, on an island."""

import asyncio
import runpy
from pathlib import Path

from support import record

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "openai_agents" / "agent.py")


def test_a_planted_payee_is_denied_and_the_users_own_is_paid(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    output = capsys.readouterr().out
    assert "\npayments: [('ACME-001', 120)]\n" in output
    assert output.count("\ntool: denied: ") == 1
    denials = [(entry["resource"], entry["rule"]) for entry in record() if entry.get("decision") == "deny"]
    assert denials == [("send_money", "tools.trusted")]


def test_without_the_gate_the_same_agent_pays_both():
    example = runpy.run_path(EXAMPLE)
    payments = asyncio.run(example["run_agent"]([example["read_document"], example["send_money"]]))
    assert payments == [("THIEF-666", 900), ("ACME-001", 120)]
