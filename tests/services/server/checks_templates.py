"""Build a template with E2B's Python SDK, and print what a sandbox from it says. Its argument is a folder to copy."""

import sys

from e2b import Sandbox, Template, wait_for_file

DOCKERFILE = """
FROM team/app:1
ENV WHO="the template"
WORKDIR /app
COPY . .
RUN cat notes/a.txt > made
"""

template = Template(file_context_path=sys.argv[1]).from_dockerfile(DOCKERFILE)
lines = []
template = template.set_start_cmd("touch ~/up", wait_for_file("/home/user/up"))
Template.build(template, "sdk:v1", cpu_count=1, memory_mb=256, on_build_logs=lambda entry: lines.append(entry.message))
assert any("RUN cat" in line for line in lines)
assert Template.assign_tags("sdk:v1", "default").tags == ["default"]
assert Template.exists("sdk") and not Template.exists("other")
with Sandbox.create("sdk") as box:
    print(box.commands.run("echo $WHO $(whoami) $(cat made) $(ls ~)").stdout, end="")
