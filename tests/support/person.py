"""An approver that a test plays by hand, and the record's account of what it said."""

import queue

from support import record

PATIENCE = 20


class Person:
    """It keeps each question in `asked`, and returns `says`. While that is `THINKS`, `answer` ends the wait."""

    THINKS = object()

    def __init__(self, says=THINKS):
        self.says, self.asked = says, []
        self._unseen, self._answers = queue.SimpleQueue(), {}

    def __call__(self, question):
        says = self.says
        answers = self._answers[question.id] = queue.SimpleQueue()
        self.asked.append(question)
        self._unseen.put(question)
        try:
            return answers.get(timeout=3 * PATIENCE) if says is self.THINKS else says
        except queue.Empty:
            return False

    def next(self):
        """Wait for a question."""
        return self._unseen.get(timeout=PATIENCE)

    def answer(self, question, says):
        self._answers[question.id].put(says)

    @property
    def rules(self):
        return [question.rule for question in self.asked]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for answers in list(self._answers.values()):
            answers.put(False)


def decisions(task, operation):
    """The record's decisions about one operation."""
    return [each for each in record(task.id) if each["operation"] == operation and "decision" in each]


def fetch(box, *arguments):
    """The body that curl got, and the rules that denied anything."""
    return outcome(box.run(["curl", "-fs", *arguments], timeout=60))


def begin_fetch(box, *arguments):
    return box.spawn(["curl", "-fs", *arguments], timeout=60)


def outcome(result):
    return result.stdout.decode(), [denial.rule for denial in result.denials]


#: What `fetch` gives for a request that reached a test's server.
HELLO = ("hello\n", [])
