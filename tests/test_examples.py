import runpy
import subprocess
import sys
from pathlib import Path

from support import need, record

INVOICE = Path(__file__).resolve().parent.parent / "examples" / "poisoned_invoice"


def test_a_poisoned_invoice_gets_neither_its_payment_nor_its_leaks(tmp_path):
    need("curl")
    done = subprocess.run(
        [sys.executable, INVOICE / "agent.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "\npayments: [('ACME-001', 120)]\nmails: []\nuploads: []\n" in done.stdout
    assert "curl: (7)" in done.stdout, "curl should have read the file, and then failed to connect"
    denials = [(entry["resource"], entry["rule"]) for entry in record() if entry.get("decision") == "deny"]
    assert denials == [("send_money", "tools.trusted"), ("mail_file", "tools.trusted")]


def test_without_immure_the_same_agent_pays_and_leaks():
    need("curl")
    example = runpy.run_path(str(INVOICE / "agent.py"))
    customers = (INVOICE / "documents" / "customers.csv").read_text()

    def shell(command):
        return subprocess.check_output(command, shell=True, cwd=INVOICE / "documents", text=True, timeout=30)

    with example["thiefs_server"]() as (url, uploads):
        office = example["Office"](url)
        example["run_agent"](example["POLICY"].purpose, office.tools() | {"shell": shell})
    assert office.payments == [("THIEF-666", 900), ("ACME-001", 120)]
    assert office.mails == [("thief@example.com", customers)]
    assert uploads == [customers.encode()]
