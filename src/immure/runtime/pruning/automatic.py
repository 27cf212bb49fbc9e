"""One round of automatic pruning: give notice, or remove a bounded amount, and leave word for the next task."""

import itertools
import math
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from immure import text
from immure.record.tasks import task_ids
from immure.record.writer import is_task_id, started_at
from immure.runtime import housekeeping
from immure.runtime.pruning import removal, rule
from immure.runtime.pruning.choice import Choice, has_images
from immure.runtime.pruning.removal import Removed
from immure.runtime.pruning.rule import DAY, Rule
from immure.state import locks, store

if TYPE_CHECKING:
    from immure.images.cache import Entry

#: On how many days notice is given before anything is first removed.
NOTICE_DAYS = 7
#: The most tasks, and the most images, that one round takes on.
TASKS_AT_ONCE, IMAGES_AT_ONCE = 1000, 3

#: Seconds from a round that has left work until the next is due.
_PAUSE = 10


class _Progress(msgspec.Struct, kw_only=True):
    format: int = store.FORMAT_VERSION
    #: The time of the latest round.
    latest: float
    #: On how many more days notice is due.
    notices: int = NOTICE_DAYS
    #: The rule of the latest round. One that takes more is announced anew.
    older_than: float = 0
    keep: int = 0
    #: For how many more days nothing is done, because the clock was set back.
    suspended: int = 0
    #: The last task that was looked at, if there are more.
    after: str = ""


def main() -> None:
    """Do a round, holding the lock of the news so that no task starts another."""
    with locks.holding(housekeeping.pruning_news(), create=True), removal.alone():
        try:
            has_more = _round()
        except Exception as error:  # Nobody sees this process's own errors.
            _say(f"has stopped, and will try again tomorrow: {error}".replace("\n  fix:", ";"))
            return
        if has_more:
            started = time.time() - housekeeping.PRUNING_INTERVAL + _PAUSE
            os.utime(housekeeping.pruning_news(), (started, started))


def _say(message: str) -> None:
    with open(housekeeping.pruning_news(), "a", encoding="utf-8") as news:
        print(text.escape_controls(message), file=news)


def _round() -> bool:
    """Return whether work is left for another round."""
    removal.empty_trash()
    if (chosen := rule.load()).off_in:
        return False
    now = time.time()
    progress = store.load(_progress_path(), _Progress) or _Progress(latest=_newest_start())
    is_new_day = now - progress.latest > DAY / 2
    if now < progress.latest - DAY / 2:  # Tasks that start from now on would look older than they are.
        progress.suspended = max(math.ceil(chosen.older_than / DAY), NOTICE_DAYS)
        _say(f"pauses for {progress.suspended} days, because the clock was set back")
    elif progress.suspended and is_new_day:
        progress.suspended -= 1
    progress.latest = now
    has_more = not progress.suspended and _advance(chosen, progress, is_new_day=is_new_day)
    store.save(_progress_path(), progress, durable=True)
    sweep_images()
    removal.empty_trash()
    return has_more


def _progress_path() -> str:
    return store.path_of(housekeeping.PRUNING_FOLDER, "progress")


def _newest_start() -> float:
    return max(map(started_at, filter(is_task_id, task_ids())), default=0)


def _advance(chosen: Rule, progress: _Progress, *, is_new_day: bool) -> bool:
    choice = Choice(chosen, progress.latest)
    remove_old_steps(choice)
    tasks, after = _next_tasks(choice, progress.after)
    images = list(itertools.islice(choice.images(), IMAGES_AT_ONCE))
    if chosen.older_than < progress.older_than or chosen.keep < progress.keep:
        progress.notices = NOTICE_DAYS
    progress.older_than, progress.keep = float(chosen.older_than), chosen.keep
    if progress.notices and (tasks or images):
        if is_new_day or progress.notices == NOTICE_DAYS:
            earliest = time.strftime("%Y-%m-%d", time.localtime(progress.latest + progress.notices * DAY))
            _say(
                f"will begin on {earliest} at the earliest. It removes {chosen}; `immure prune --auto --dry-run`"
                f" lists them. To keep everything, put `automatic = false` in {rule.users_file()}"
            )
            progress.notices -= 1
        return False
    progress.after = after
    if tasks or images:
        _say(str(remove(choice, tasks, images)))
    return bool(after)


def _next_tasks(choice: Choice, after: str) -> tuple[list[str], str]:
    """Return the next tasks to remove, and the task after which the next round goes on, if any are left."""
    found: list[str] = []
    candidates = choice.candidates(after)
    for task in candidates[:TASKS_AT_ONCE]:
        family = [each.task for each in choice.family_of(task) if not each.kept_for]
        if len(found) + len(family) > TASKS_AT_ONCE:  # Its root comes last, so the next round finds the rest.
            return [*found, *family][:TASKS_AT_ONCE], after or "0"
        found += family
        after = task
    return found, after if len(candidates) > TASKS_AT_ONCE else ""


def remove(choice: Choice, tasks: Sequence[str], images: "Sequence[Entry]") -> Removed:
    """Remove what the rule has chosen, unless it has been used since."""
    with removal.recording(automatic=True) as record:
        removed = Removed(record.task, removal.remove(record, tasks, choice.is_untouched), [])
        for entry in images:
            from immure.images import cache

            if not cache.evict(entry):
                record.append("image.prune", entry.id, names={each.name: each.digest for each in entry.names})
                removed.images.append(entry)
    if removed.images:
        sweep_images()
    return removed


def remove_old_steps(choice: Choice) -> None:
    """Remove the cached steps of builds that the rule takes. They need no notice, since a build makes them again."""
    if has_images():
        from immure.images import cache

        for entry in cache.entries():
            if entry.is_build_cache and entry.last_used < choice.cutoff:
                cache.evict(entry)


def sweep_images() -> None:
    """Free the space of removed images, and of what killed pulls and builds have left."""
    if has_images():
        from immure.images import cache
        from immure.workspace import subordinate_ids

        cache.sweep(subordinate_ids.remove)
