"""When a sandbox ends, record the changes that it made directly in host folders, and warn of notable deletions."""

import contextlib
import os

from immure.runtime.results import Notice
from immure.runtime.task import TaskRuntime
from immure.text import listed
from immure.workspace import trees
from immure.workspace.git import provenance
from immure.workspace.held import Held
from immure.workspace.journal import closing
from immure.workspace.journal.reader import JournalReader
from immure.workspace.journal.report import MANY_DELETIONS, Report


def account_for(task: TaskRuntime, sandbox: int, held: Held, start: int) -> None:
    """Record a sandbox's changes. `start` is the length that the journal had when the sandbox began."""
    journal = JournalReader(held, start)
    closing.remove_mount_points(journal)
    closing.conclude(journal)
    provenance.end(held.name, journal.histories)
    if start == 0 and not any(history.has_changed for history in journal.histories.values()):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(journal.path)
        trees.remove(journal.originals)
        return
    report = Report(journal, held.read().live)
    for line in report.lines(f"{task.record.folder}/files-{sandbox}"):
        task.note(line.operation, line.resource, sandbox=sandbox, **line.details)
    files = report.deleted()
    repositories = report.deleted_repositories()
    undo = f"`immure undo {held.task}` brings"
    if repositories or len(files) >= MANY_DELETIONS:
        what = [f"{len(files):,} file{'' if len(files) == 1 else 's'}"] if files else []
        what += [f"the repository {listed(repositories, 3)}"] if repositories else []
        task.notify(Notice("deleted", "the sandbox", f"deleted {' and '.join(what)}; {undo} everything back"))
    elif guarded := report.deleted_guarded():
        task.notify(Notice("deleted", "the sandbox", f"deleted the guarded file {listed(guarded, 5)}; {undo} it back"))
