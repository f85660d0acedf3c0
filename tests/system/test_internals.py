"""Each module that borrows a library's private parts notices a version that it was not tested with."""

import importlib.metadata

import grpc

from coldrow.export.torchrec import internals as torchrec_internals
from coldrow.system import torch_internals
from coldrow.wire import grpc_internals


def test_another_pytorch_is_named_in_a_warning(caplog):
    torch_internals.check_version()
    assert not caplog.records
    torch_internals.check_version("2.130.0")
    assert [record.found for record in caplog.records] == ["2.130.0"]


def test_another_torchrec_is_named_in_a_warning(caplog, monkeypatch):
    torchrec_internals.warn_if_untested()
    assert not caplog.records
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "3.0.1")
    torchrec_internals.warn_if_untested()
    assert "3.0.1" in caplog.text


def test_another_major_version_of_grpcio_gets_the_public_interface(monkeypatch):
    with grpc.insecure_channel("127.0.0.1:1") as channel:  # It connects at its first call, and there is none.
        assert grpc_internals.is_available_on(channel)
        monkeypatch.setattr(grpc, "__version__", "2.0.0")
        assert not grpc_internals.is_available_on(channel)
