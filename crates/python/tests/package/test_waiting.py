"""Streams, threads, tasks and signals."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from conftest import ENDLESS, LLAMA, RECORD

import lowbeam

SHORT = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}


def assert_frees_its_slot(model):
    """The model has only one sequence slot, so a new answer can start only once the one before has stopped."""
    for _ in range(1000):
        try:
            return model.generate([1], max_tokens=1)
        except lowbeam.BusyError:
            time.sleep(0.01)
    pytest.fail("the answer goes on")


def test_pieces_join_to_the_answer_in_both_kinds_of_loop(model):
    whole = model.generate(RECORD["messages"], **SHORT).text

    async def pieces():
        return [piece async for piece in model.stream(RECORD["messages"], **SHORT)]

    async def several():
        return await asyncio.gather(pieces(), *(model.stream(RECORD["messages"], **SHORT) for _ in range(5)))

    first, *others = asyncio.run(several())
    assert len(first) > 1
    assert {"".join(first), "".join(model.stream(RECORD["messages"], **SHORT)), *map(str, others)} == {whole}


def test_closing_or_dropping_a_stream_stops_it(narrow):
    with narrow.stream([1], **ENDLESS) as stream, pytest.raises(lowbeam.BusyError):
        narrow.generate([1])
    assert_frees_its_slot(narrow)
    assert stream.result().finish == "cancelled"
    next(narrow.stream([1], **ENDLESS))
    assert_frees_its_slot(narrow)


def test_other_threads_run_during_a_wait(narrow):
    # The prefill of this prompt takes minutes, so there is one unbroken wait.
    stream = narrow.stream([1] * 240_000)
    threading.Timer(0.1, stream.close).start()
    assert stream.result().finish == "cancelled"


def test_a_cancelled_task_stops_its_answer(narrow):
    stream = narrow.stream([1] * 240_000)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(stream, 0.1))
    assert_frees_its_slot(narrow)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate([1], **ENDLESS),
        lambda model: model.batch([[1] * 240_000]),
        lambda model: model.logits([1] * 240_000, first=-1),
    ],
)
def test_ctrl_c_interrupts_and_stops_the_work(narrow, call):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call(narrow)
    signal.signal(signal.SIGINT, previous)
    assert_frees_its_slot(narrow)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=60)


def test_python_exits_cleanly_with_answers_under_way():
    start = (
        f"import asyncio, lowbeam; m = lowbeam.Model({str(LLAMA)!r}, device='cpu'); s = m.stream([1], ignore_eos=True)"
    )
    ended = python("-c", start + "; asyncio.run(anext(s))")
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_process_gets_an_error_and_no_hang():
    start = f"import os, lowbeam; m = lowbeam.Model({str(LLAMA)!r}, device='cpu')"
    assert "do not survive a fork" in python("-c", start + "; os.wait() if os.fork() else m.generate([1])").stderr


def test_the_package_holds_the_command():
    assert python("-m", "lowbeam", "--version").stdout == f"lowbeam {lowbeam.__version__}\n"
    assert '"vocabulary"' in python("-m", "lowbeam", "info", LLAMA, "--json").stdout
    assert [python("-m", "lowbeam", *wrong).returncode for wrong in (["info", "/no/model"], ["inf0"])] == [1, 2]
    assert "--prefill-device" in python("-m", "lowbeam", "completions", "bash").stdout
