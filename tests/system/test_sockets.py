"""Questions between processes: work that gets on may take any time, and nothing else may."""

import errno
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import coldrow
from coldrow import errors
from coldrow.protos import processes_pb2 as pb
from coldrow.system import patience, sockets
from coldrow.system.error_messages import AbsentError
from coldrow.system.patience import PatientLock, StuckError
from coldrow.wire.channels import error_type
from tests.support.servers import eventually

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"]


def ask(folder, method, **keywords):
    return sockets.ask(folder / "s", "It", SERVICE.methods_by_name[method], pb.Empty(), **keywords)


def send(folder, data, **keywords):
    method = SERVICE.methods_by_name["Administer"]
    return sockets.ask(folder / "s", "It", method, pb.AdminRequest(request=data), **keywords).response


def echo(message):
    return pb.AdminResponse(response=message.request)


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
        return pb.Readiness(is_ready=True)

    def wait_for(lock):
        eventually(lambda: not lock.is_free)
        with lock.held():
            return "next"

    done, stuck, busy = threading.Event(), PatientLock("The stuck one"), PatientLock("The busy one")
    handlers = {"Sync": lambda _: work(stuck, True), "IsReady": lambda _: work(busy, False)}
    sockets.answer(tmp_path / "s", SERVICE, handlers, needs_progress=True)
    with ThreadPoolExecutor(2) as threads:
        try:
            slow = [threads.submit(ask, tmp_path, "IsReady"), threads.submit(wait_for, busy)]
            with pytest.raises(StuckError, match="It has made no progress"):
                ask(tmp_path, "Sync")
            with pytest.raises(StuckError, match="The stuck one has made no progress"):
                wait_for(stuck)
        finally:
            done.set()
    assert [future.result() for future in slow] == [pb.Readiness(is_ready=True), "next"]


@pytest.mark.parametrize(("earlier", "size"), [(0, 10 << 20), (1, 1)])
def test_a_send_or_a_connect_that_is_never_taken_is_given_up(tmp_path, earlier, size):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as other:
        listener.bind(str(tmp_path / "s"))
        listener.listen(0)
        if earlier:
            other.connect(str(tmp_path / "s"))
        with pytest.raises(coldrow.UnavailableError, match="not answered within"):
            send(tmp_path, bytes(size), patience_seconds=0.1)


def test_questions_of_one_kind_are_bounded_and_keep_no_others_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "MOST_OF_A_KIND", 2)
    arrived, done = [], threading.Event()
    handlers = {"IsReady": lambda _: arrived.append(1) or pb.Readiness(is_ready=done.wait()), "Administer": echo}
    sockets.answer(tmp_path / "s", SERVICE, handlers)
    with ThreadPoolExecutor(2) as threads:
        try:
            waiting = [threads.submit(ask, tmp_path, "IsReady") for _ in range(2)]
            eventually(lambda: len(arrived) == 2)
            with pytest.raises(coldrow.ResourceExhaustedError, match="2 calls of this kind"):
                ask(tmp_path, "IsReady")
            large = bytes(range(256)) * 20_000
            assert send(tmp_path, large) == large
        finally:
            done.set()
    assert all(future.result().is_ready for future in waiting)


def test_a_fault_of_the_answering_side_is_internal_and_logged(tmp_path, caplog):
    sockets.answer(tmp_path / "s", SERVICE, {"Administer": lambda message: int(message.request)})
    with pytest.raises(coldrow.ColdrowError, match="ValueError") as raised:
        send(tmp_path, b"none")
    assert raised.value.status == "INTERNAL" and caplog.records[-1].exc_info


def test_an_error_keeps_its_kind_and_its_words(tmp_path):
    class PrivateError(errors.StorageError):
        pass

    def fail(message):
        raise cases[int(message.request)][0](words)

    shared = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    cases = [(kind, kind) for kind in (*shared, StuckError, AbsentError)]
    cases += [(PrivateError, errors.StorageError), (error_type(grpc.StatusCode.NOT_FOUND), errors.NotFoundError)]
    words = os.fsdecode(b"/caf\xe9/caf\xc3\xa9 is missing.")
    sockets.answer(tmp_path / "s", SERVICE, {"Administer": fail})
    for index, (_, expected) in enumerate(cases):
        with pytest.raises(coldrow.ColdrowError) as raised:
            send(tmp_path, b"%d" % index)
        assert (raised.type, raised.value.args) == (expected, (words,))


def test_a_failed_accept_does_not_end_the_answers(tmp_path, monkeypatch):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def failing_once(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_once)
    sockets.answer(tmp_path / "s", SERVICE, {"Administer": echo})
    assert send(tmp_path, b"1") == b"1"
