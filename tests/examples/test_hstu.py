"""The HSTU example, on made-up ratings."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import coldrow
from examples import hstu_model
from tests.examples.test_movielens import grouplens, write
from tests.support.reference import assert_close, on_ssd


@pytest.mark.long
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


def test_histories_near_the_limit_export_and_are_checked(tmp_path):
    def request(lengths, candidates=4):
        events = sum(lengths)
        ids = torch.randint(30, (events,)), torch.randint(6, (events,))
        return *ids, torch.tensor(lengths), torch.randint(30, (len(lengths), candidates))

    torch.manual_seed(0)
    model = hstu_model.HSTU(30, dim=8, layers=1).eval()
    coldrow.export(model, tmp_path, request([50, 45, *[50] * 12]), dtype="fp32", fused_params=on_ssd("movie"))
    with coldrow.load(tmp_path) as served, torch.no_grad():
        for inputs in (request([1], 1), request([50]), request([3, 1, 20], 9)):
            assert_close(served(*inputs)["default"], model(*inputs).numpy())
        for lengths, message in (([51, 2], "too long"), ([0, 2], "at least one event")):
            with pytest.raises(coldrow.InvalidArgumentError, match=rf"hstu_model.py:\d+ fails.*{message}"):
                served(*request(lengths))
