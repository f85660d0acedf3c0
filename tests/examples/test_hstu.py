"""The HSTU example, on made-up ratings."""

import re
import runpy
import sys
from pathlib import Path

import torch

from examples import hstu_model
from tests.examples.test_movielens import grouplens, write


def test_the_example_learns_an_order_and_serves_the_models_scores(tmp_path, monkeypatch, capsys):
    # Each user goes round the movies from a start of their own, so popularity tells little and the last movie all.
    ratings = [f"{user}\t{(user + step) % 40 + 1}\t4\t{step}" for user in range(40) for step in range(3 + user % 9)]
    folder = write(tmp_path, grouplens() | {"u.data": ratings})
    script = Path(hstu_model.__file__).with_name("hstu.py")
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), str(folder), "--epochs", "25"])
    threads = torch.get_num_threads()
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        torch.set_num_threads(threads)

    output = capsys.readouterr().out
    popularity, model, served = map(float, re.findall(r"NDCG@10 (\S+)", output))
    assert served == model > 0.9 and popularity < 0.3
    assert float(re.search(r"Largest difference: (\S+)", output)[1]) <= 1e-4
    assert int(re.search(r"(\d+) SSD reads", output)[1]) > 0
