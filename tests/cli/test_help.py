import re

from support import immure

from immure.cli import parser


def test_help_lists_each_command_once_by_job_with_the_daily_ones_first():
    done = immure("--help")
    listed = re.findall(r"^  ([a-z]+) {2,}[A-Z]", done.stdout, re.MULTILINE)
    assert done.returncode == 0
    assert listed[:5] == ["agent", "run", "diff", "apply", "undo"]
    assert sorted(listed) == sorted(parser.COMMANDS)
    assert "\n\nsee what happened:\n  tasks " in done.stdout
