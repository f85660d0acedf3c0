"""A pytest plugin that keeps each bundle that the release's own tests call, with the calls and their answers."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from outcomes import outcome, plain

import coldrow
from coldrow.errors import ColdrowError


@pytest.fixture(autouse=True)
def record(request, monkeypatch):
    load = coldrow.load

    def recorded_load(path, *arguments, **keywords):
        model, kept = load(path, *arguments, **keywords), Path(os.environ["RECORDS"])
        record = kept / f"{len(os.listdir(kept)):03}-{request.node.originalname}"
        shutil.copytree(path, record / "model" / (Path(path).name if Path(path, "manifest.json").exists() else ""))
        (record / "calls").write_bytes(pickle.dumps((arguments, keywords)))
        for name in ("predict", "lookup"):
            setattr(model, name, recorded(getattr(model, name), record / "calls"))
        return model

    monkeypatch.setattr(coldrow, "load", recorded_load)


def recorded(method, path):
    def call(*arguments, **keywords):
        def keep(answer):
            with path.open("ab") as file:
                file.write(pickle.dumps((method.__name__, arguments, keywords, answer)))

        try:
            answer = method(*arguments, **keywords)
        except ColdrowError as error:
            keep(type(error).__name__)
            raise
        keep(plain(answer))
        return answer

    return call


def replay(kept):
    """Returns the recorded answers and this release's, by bundle."""
    recorded_answers, answers = {}, {}
    for record in sorted(kept.iterdir()):
        with (record / "calls").open("rb") as file:
            (arguments, keywords), calls = pickle.load(file), []
            while file.peek(1):
                calls.append(pickle.load(file))
        with coldrow.load(record / "model", *arguments, **keywords) as model:
            # The first call of a version runs in PyTorch alone, so every call is made twice.
            answers[record.name] = [outcome(getattr(model, name), *a, **k) for name, a, k, _ in calls * 2]
        recorded_answers[record.name] = [call[-1] for call in calls * 2]
    return recorded_answers, answers
