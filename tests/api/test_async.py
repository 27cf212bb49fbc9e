import asyncio
import functools
import inspect
import signal

import pytest
from support import record

from immure import AsyncProcess, AsyncSandbox, AsyncTask, Process, Sandbox, SandboxGone, Task
from immure.api.aio import AsyncFiles
from immure.api.sync import Files

SLEEPER = "echo $$ > pid; touch started; exec sleep 600"


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), 60))

    return run


async def started(box):
    while not await box.files.exists("started"):
        await asyncio.sleep(0.02)


async def sleeper_lives(box):
    return (await box.run("kill -0 $(cat pid)")).exit_code == 0


@pytest.mark.parametrize(
    ("blocking", "mirror"), [(Sandbox, AsyncSandbox), (Task, AsyncTask), (Process, AsyncProcess), (Files, AsyncFiles)]
)
def test_every_method_has_a_mirror_with_the_same_parameters(blocking, mirror):
    for name, method in inspect.getmembers(blocking, inspect.isfunction):
        if not name.startswith("_"):
            assert inspect.signature(getattr(mirror, name)).parameters == inspect.signature(method).parameters


@on_a_loop
async def test_commands_and_files_work():
    async with AsyncSandbox() as box:
        await box.files.write("folder/file", bytes(1 << 20))
        result = await box.run("cat; wc -c < file; exit 3", stdin="size ", cwd="folder")
        assert (result.exit_code, result.text) == (3, f"size {1 << 20}\n")
        assert await box.files.read("folder/file") == bytes(1 << 20)
        assert await box.files.list() == [await box.files.stat("folder")]
        await box.files.remove("folder", recursive=True)
        assert not await box.files.exists("folder")
    with pytest.raises(SandboxGone):
        await box.run("true")


@on_a_loop
async def test_commands_run_at_the_same_time_in_a_sandbox_that_starts_once():
    box = AsyncSandbox()
    meeting = "touch {0}; until [ $(ls | wc -l) = 10 ]; do sleep 0.05; done; echo {0}"
    results = await asyncio.gather(*(box.run(meeting.format(number)) for number in range(10)))
    await box.close()
    assert [int(each.text) for each in results] == list(range(10))


@on_a_loop
async def test_a_process_is_written_to_streamed_and_signalled():
    async with AsyncSandbox() as box:
        cat, sleep = await box.spawn(["cat"]), await box.spawn(["sleep", "600"])
        await cat.write(bytes(1 << 20))
        await cat.close_stdin()
        assert b"".join([chunk async for chunk in cat.stream()]) == bytes(1 << 20)
        await sleep.signal(signal.SIGHUP)
        assert (await sleep.wait()).exit_code == 129


@pytest.mark.parametrize("cancellations", [1, 3])
@on_a_loop
async def test_cancelling_a_run_ends_its_command(cancellations):
    async with AsyncSandbox() as box:
        run = asyncio.create_task(box.run(SLEEPER))
        await started(box)
        assert await sleeper_lives(box)
        for _ in range(cancellations):
            run.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await run
        assert not await sleeper_lives(box)


@on_a_loop
async def test_cancelling_a_wait_ends_the_command_but_its_own_timeout_does_not():
    async with AsyncSandbox() as box:
        process = await box.spawn(SLEEPER)
        await started(box)
        with pytest.raises(TimeoutError):
            await process.wait(0.01)
        assert await sleeper_lives(box)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.wait(), 0.05)
        assert process.poll().ended == "stopped"
        assert not await sleeper_lives(box)


@on_a_loop
async def test_cancelling_a_transfer_keeps_the_sandbox():
    async with AsyncSandbox() as box:
        await box.files.write("big", bytes(8 << 20))
        for transfer in (box.files.read("big"), box.files.write("other", bytes(8 << 20))):
            work = asyncio.create_task(transfer)
            await asyncio.sleep(0)
            work.cancel()
            with pytest.raises(asyncio.CancelledError):
                await work
        assert (await box.run("true")).exit_code == 0


@on_a_loop
async def test_cancelling_the_start_leaves_nothing_open():
    box = AsyncSandbox()
    entering = asyncio.create_task(box.__aenter__())
    await asyncio.sleep(0)
    entering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await entering
    assert [each["operation"] for each in record(box.task.id)[-2:]] == ["sandbox.end", "task.end"]


@on_a_loop
async def test_closing_a_task_stops_a_run_in_its_sandbox():
    async with AsyncTask() as task:
        box = task.sandbox()
        run = asyncio.create_task(box.run(SLEEPER))
        await started(box)
    assert (await run).ended == "stopped"


@on_a_loop
async def test_a_sandbox_that_is_closed_before_use_never_starts():
    box = AsyncSandbox()
    await box.close()
    with pytest.raises(SandboxGone):
        await box.run("true")
    assert [each["operation"] for each in record(box.task.id)] == ["task.start", "task.end"]
