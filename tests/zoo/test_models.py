"""Tries three of the zoo's models. `make zoo` tries all."""

import pytest

import coldrow

from . import trial
from .catalog import ZOO


def test_outside_models_are_served_exactly_and_merged(tmp_path):
    entries = [ZOO["deepctr.WDL"], ZOO["rechub.DIN"]]
    for entry in entries:
        trial.export(entry, tmp_path / "models")
    server = trial.SharedServer(tmp_path / "models", tmp_path)
    try:
        assert [server.check(entry) for entry in entries] == [True, True]
    finally:
        server.stop()


def test_a_packed_gru_is_refused_and_runs_offloaded(tmp_path):
    with pytest.raises(coldrow.ExportError):
        trial.export(ZOO["rechub.NARM"], tmp_path)
    trial.check_offloaded(ZOO["rechub.NARM"], tmp_path)
