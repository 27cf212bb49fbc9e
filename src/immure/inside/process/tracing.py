"""Substitute system calls: have a thread that is waiting in one call make another in its place.

Some calls, such as `chdir` and `execve`, cannot be made on a thread's behalf, and seccomp cannot change their
arguments. So init attaches with ptrace for the length of one call. The thread gains nothing by it: the new call passes
its own filters and Landlock rules, as if it had chosen those arguments itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal

from immure.inside.core import linux
from immure.inside.core.calls import refuse
from immure.inside.process import kernel, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from immure.inside.core.calls import Listener, SystemCall
    from immure.inside.core.wire import Waits
    from immure.inside.files.broker import Broker

# The register indexes of a call's number, result, program counter and arguments, and the instruction's length.
if kernel.IS_ARM:
    _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION = 8, 0, 32, (0, 1, 2, 3, 4, 5), 4
else:
    _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION = 10, 10, 16, (14, 13, 12, 7, 9, 8), 2
#: The kernel's own results for a call that is to start again: ERESTARTSYS and ERESTARTNOINTR.
RESTART_OR_EINTR, _RESTART = -512, -513
#: PTRACE_O_TRACESYSGOOD and PTRACE_O_EXITKILL.
_OPTIONS = 1 | 1 << 20
_AT_SYSCALL, _EVENT_STOP = signal.SIGTRAP | 0x80, 128
_ALL_THREADS, _READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS = 0x40000000, 0x3, 0x22
_PATIENCE_MS = 20
#: SIGSTOP cannot be blocked, and makes a call start again.
_MAX_RESTARTS = 100
_BLOCK = 65536


class Tracer:
    """Runs one substitution at a time, while it goes on answering the calls of the thread's listener."""

    def __init__(self) -> None:
        self._children = linux.signalfd(signal.SIGCHLD)
        self._listener: Listener | None = None
        self._thread = self._process = 0
        self._saved: list[int] = []
        self._expected: tuple[int, list[int]] | None = None
        self._has_executed = False
        #: The substitutions that were requested while another was running, and an eventfd that counts them.
        self._queue: list[tuple[SystemCall, Callable[[], int]]] = []
        self._queued = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        #: The file broker, whose count of disk use must go on however long a substituted call takes.
        self.broker: Broker | None = None

    def is_substitute(self, call: SystemCall, number: int) -> bool:
        """Return whether a call is the one that init has just had a thread make.

        The number counts too, since another thread could have changed the code that makes it.
        """
        return call.pid == self._thread and (number, call.arguments) == self._expected

    def substitute(self, call: SystemCall, work: Callable[[], int]) -> None:
        """Answer a call with the result of `work`, which uses `run` and `run_with`."""
        if is_asked_to_exit():  # The call could wait for ever.
            return
        if self._listener is not None:
            self._queue.append((call, work))
            os.eventfd_write(self._queued, 1)
            return
        self._listener = call.listener
        try:
            self._trace(call, work)
        except ProcessLookupError:
            self._reap_killed_thread()
        except OSError:  # The thread ended before it was traced.
            pass
        self._listener, self._expected = None, None
        signal.raise_signal(signal.SIGCHLD)  # A SIGCHLD for a command's exit may have been consumed meanwhile.

    def serve_queue(self) -> Waits:
        """Make one queued substitution in each round of init's loop, so that its other work has a turn between them."""
        while True:
            yield self._queued, select.POLLIN
            os.eventfd_read(self._queued)
            call, work = self._queue.pop(0)
            if call.listener.descriptor >= 0:  # Otherwise its command has ended.
                self.substitute(call, work)

    def _reap_killed_thread(self) -> None:
        """Wait for a thread that was killed while it was traced, before anything else is.

        Another thread's `execve` waits until this one is reaped, and holds a lock that attaching needs.
        """
        if self._thread != self._process:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._thread, _ALL_THREADS)

    def _trace(self, call: SystemCall, work: Callable[[], int]) -> None:
        self._thread = call.pid
        self._process = view.process_of(call.pid)
        self._has_executed = False
        call.listener.require_waiting(call)
        try:
            kernel.ptrace(kernel.PTRACE_SEIZE, call.pid, _OPTIONS)
        except OSError:  # A debugger has it already.
            call.listener.send(call, -errno.EPERM)
            return
        try:
            call.listener.require_waiting(call)
            is_waiting = True
        except FileNotFoundError:  # Before Linux 5.19, a signal can end the wait. Then just detach again.
            is_waiting = False
        kernel.ptrace(kernel.PTRACE_INTERRUPT, call.pid)
        with contextlib.suppress(FileNotFoundError):  # Before Linux 5.19, the interrupt has already ended the wait.
            call.listener.send(call, _RESTART)
        stop = self._await_stop()
        if is_waiting and stop >> 8 == _EVENT_STOP:
            self._work_while_stopped(work)
        kernel.ptrace(kernel.PTRACE_DETACH, self._thread, _signal_in(stop))

    def _work_while_stopped(self, work: Callable[[], int]) -> None:
        self._saved = kernel.get_registers(self._thread)
        if not kernel.IS_ARM:  # On ARM the kernel has already stepped back, for the call to start again.
            self._saved[_COUNTER] -= _INSTRUCTION
        mask = kernel.swap_signal_mask(self._thread, -1)
        try:
            result = work()
        except OSError as error:
            result = -(error.errno or errno.EINVAL)
        if not self._has_executed:
            self._saved[_COUNTER] += _INSTRUCTION
            self._saved[_RESULT] = result
            kernel.set_registers(self._thread, self._saved)
        kernel.swap_signal_mask(self._thread, mask)

    def run(self, number: int, arguments: Sequence[int]) -> int:
        """Have the thread make a call. Returns its result, which is negative for an error."""
        values = [each % (1 << 64) for each in (*arguments, 0, 0, 0, 0, 0, 0)][:6]
        registers = self._saved.copy()
        self._expected = (number, values)
        for index, value in zip((_NUMBER, *_ARGUMENTS), (number, *values), strict=True):
            registers[index] = value
        for _ in range(_MAX_RESTARTS):
            kernel.set_registers(self._thread, registers)
            self._resume_until_syscall()
            self._resume_until_syscall()
            after = kernel.get_registers(self._thread)
            self._has_executed = after[_COUNTER] != registers[_COUNTER] + _INSTRUCTION
            if self._has_executed or after[_RESULT] not in (RESTART_OR_EINTR, _RESTART):
                return 0 if self._has_executed else after[_RESULT]
        return -errno.EINTR

    def run_with(self, number: int, size: int, prepare: Callable[[int], tuple[bytes, list[int]]]) -> int:
        """Have the thread make a call that needs `size` bytes of data in its memory.

        `prepare` takes the data's address, and returns the data and the call's arguments. The data goes into a new
        mapping, since a goroutine's stack has no room to spare.
        """
        if (address := self.run(kernel.NUMBERS["mmap"], (0, size, _READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, -1, 0))) < 0:
            return address
        data, arguments = prepare(address)
        for offset in range(0, len(data), _BLOCK):
            linux.process_vm_writev(self._thread, address + offset, data[offset : offset + _BLOCK])
        result = self.run(number, arguments)
        if not self._has_executed:
            self.run(kernel.NUMBERS["munmap"], (address, size))
        return result

    def _resume_until_syscall(self) -> None:
        stop = 0
        while stop != _AT_SYSCALL:
            kernel.ptrace(kernel.PTRACE_SYSCALL, self._thread, _signal_in(stop))
            stop = self._await_stop()

    def _await_stop(self) -> int:
        """Return the thread's next stop. Raises ProcessLookupError if it ends. A process is left for init to reap."""
        poll = select.poll()
        poll.register(self._children, select.POLLIN)
        if listener := self._listener:
            poll.register(listener.descriptor, select.POLLIN)
        if broker := self.broker:
            poll.register(broker.timer, select.POLLIN)
        while True:
            try:
                found = os.waitid(os.P_PID, self._thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_THREADS)
            except ChildProcessError:
                if self._thread == self._process:
                    raise refuse(errno.ESRCH) from None
                self._thread = self._process  # A thread that executes a program takes its process's id.
                continue
            if found and found.si_code == os.CLD_TRAPPED:
                return found.si_status
            if found:
                if self._thread != self._process:  # Another thread's `execve` may be waiting for it to be reaped.
                    os.waitpid(self._thread, _ALL_THREADS)
                raise refuse(errno.ESRCH)
            events = dict(poll.poll(_PATIENCE_MS))
            if broker and broker.timer in events:
                broker.tick()
            elif self._children in events:
                os.read(self._children, 4096)
            elif listener and events.get(listener.descriptor, 0) & select.POLLIN:
                listener.answer_next()
            elif self._thread == self._process and not _is_traced_by_us(self._thread):  # Another thread took its id.
                raise refuse(errno.ESRCH)


def is_asked_to_exit() -> bool:
    """Return whether init has had SIGTERM, which it acts on only in its own loop."""
    return signal.SIGTERM in signal.sigpending()


def _signal_in(stop: int) -> int:
    """Return the signal that a stop is about to deliver, or 0."""
    return stop if stop < 0x80 else 0


def _is_traced_by_us(thread: int) -> bool:
    with open(f"/proc/{thread}/status", "rb", buffering=0) as status:
        return b"\nTracerPid:\t%d\n" % os.getpid() in status.read(512)
