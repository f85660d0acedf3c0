"""Questions between processes: work that gets on may take any time, and nothing else may."""

import errno
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import coldrow
from coldrow.system import patience, sockets
from coldrow.system.patience import PatientLock, StuckError
from tests.support.servers import eventually


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "STUCK_SECONDS", 1)
    monkeypatch.setattr(patience, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(sockets, "_BEAT_SECONDS", 0.02)


def test_only_work_that_is_stuck_is_given_up(tmp_path, impatient):
    def work(lock, is_stuck):
        with lock.held():
            while not done.wait(None if is_stuck else 0.01):
                pass
        return "done"

    def wait_for(lock):
        eventually(lambda: not lock.is_free)
        with lock.held():
            return "next"

    done, stuck, busy = threading.Event(), PatientLock("The stuck one"), PatientLock("The busy one")
    handlers = {"stuck": lambda: work(stuck, True), "busy": lambda: work(busy, False)}
    sockets.answer(tmp_path / "s", handlers, needs_progress=True)
    with ThreadPoolExecutor(2) as threads:
        try:
            slow = [threads.submit(sockets.ask, tmp_path / "s", "It", "busy"), threads.submit(wait_for, busy)]
            with pytest.raises(StuckError, match="It has made no progress"):
                sockets.ask(tmp_path / "s", "It", "stuck")
            with pytest.raises(StuckError, match="The stuck one has made no progress"):
                wait_for(stuck)
        finally:
            done.set()
    assert [future.result() for future in slow] == ["done", "next"]


@pytest.mark.parametrize(("earlier", "size"), [(0, 10 << 20), (1, 1)])
def test_a_send_or_a_connect_that_is_never_taken_is_given_up(tmp_path, earlier, size):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as other:
        listener.bind(str(tmp_path / "s"))
        listener.listen(0)
        if earlier:
            other.connect(str(tmp_path / "s"))
        with pytest.raises(coldrow.UnavailableError, match="not answered within"):
            sockets.ask(tmp_path / "s", "It", "echo", bytes(size), patience_seconds=0.1)


def test_questions_of_one_kind_are_bounded_and_keep_no_others_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "MOST_OF_A_KIND", 2)
    arrived, done = [], threading.Event()
    sockets.answer(tmp_path / "s", {"wait": lambda: arrived.append(1) or done.wait(), "echo": bytes})
    with ThreadPoolExecutor(2) as threads:
        try:
            waiting = [threads.submit(sockets.ask, tmp_path / "s", "It", "wait") for _ in range(2)]
            eventually(lambda: len(arrived) == 2)
            with pytest.raises(coldrow.ResourceExhaustedError, match="2 calls of this kind"):
                sockets.ask(tmp_path / "s", "It", "wait")
            large = bytes(range(256)) * 20_000
            assert sockets.ask(tmp_path / "s", "It", "echo", large) == large
        finally:
            done.set()
    assert all(future.result() for future in waiting)


def test_a_fault_of_the_answering_side_is_internal_and_logged(tmp_path, caplog):
    sockets.answer(tmp_path / "s", {"number": int})
    with pytest.raises(coldrow.ColdrowError, match="ValueError") as raised:
        sockets.ask(tmp_path / "s", "It", "number", "none")
    assert raised.value.status == "INTERNAL" and caplog.records[-1].exc_info


def test_a_failed_accept_does_not_end_the_answers(tmp_path, monkeypatch):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def failing_once(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_once)
    sockets.answer(tmp_path / "s", {"echo": str})
    assert sockets.ask(tmp_path / "s", "It", "echo", 1) == "1"
