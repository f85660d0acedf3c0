"""Runs the code blocks of the README and of docs/training-to-serving.md, in order."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from coldrow.cli import export
from coldrow.process import ServerProcess
from tests.export.models import shards_of

ROOT = Path(__file__).parents[2]


def follow(page, tmp_path, monkeypatch):
    """Returns the names that its Python has set."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    app = typer.Typer()
    export.register(app)
    names, target = {}, ""
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.pop, "model", None)
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            if code.startswith("# model.py"):
                Path("model.py").write_text(code)
            elif language == "python":
                exec(code.replace("127.0.0.1:50051", target), names)
            elif code.startswith("coldrow export"):
                app(shlex.split(code)[2:], standalone_mode=False)
            elif code.startswith("coldrow "):
                _, command, path, *flags = shlex.split(code)
                assert command == "serve"
                settings = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
                target = stack.enter_context(ServerProcess(path, **settings | {"port": 0})).target
    return names


def test_the_readme(tmp_path, monkeypatch, capsys):
    names = follow(ROOT / "README.md", tmp_path, monkeypatch)
    plain, torchrec = (
        list(map(float, re.findall(r"[-.e\d]+", line))) for line in capsys.readouterr().out.splitlines()[-2:]
    )
    assert plain == pytest.approx(names["ranker"](names["user"], names["history"], names["item"]).tolist(), abs=5e-3)
    assert torchrec == pytest.approx([names["dlrm"](names["dense"], names["sparse"]).item()], abs=1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_guide(tmp_path, monkeypatch):
    names = follow(ROOT / "docs/training-to-serving.md", tmp_path, monkeypatch)
    assert [shard[-1] for shard in shards_of(tmp_path / "models/ranker/1")["user"]] == ["ssd"] * 4
    assert (names["answer"]["default"] > 0).all()  # It has learnt that the first dense value decides.
