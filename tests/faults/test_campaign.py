"""A few short seeds of the campaign. `python -m tests.faults.campaign` runs the long ones."""

import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import coldrow

from .campaign import run
from .campaign.deployment import Workshop
from .campaign.models import Shop, random_rows
from .campaign.questions import Rank
from .campaign.run import BUSY, EXPORT, FULL_DISK, QUIET, RUDE, SERVER, WORKER, WRITER, Setup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are injected through LD_PRELOAD")


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    with Workshop(tmp_path_factory.mktemp("campaign").resolve()) as made:
        yield made


@pytest.mark.parametrize(
    ("seed", "setup"),
    [
        (101, Setup(1, False, {QUIET: 14, BUSY: 1, RUDE: 1, FULL_DISK: 1, WRITER: 2, SERVER: 1})),
        (102, Setup(2, False, {QUIET: 8, BUSY: 1, WRITER: 1})),
        pytest.param(103, Setup(2, True, {QUIET: 20, WRITER: 2, WORKER: 3, EXPORT: 2}), marks=pytest.mark.long),
    ],
)
def test_a_seed(workshop, tmp_path, seed, setup):
    counts = run.run(workshop, tmp_path.resolve(), seed, setup)
    assert counts["operations"] == Counter(setup.deck).total() and counts["scores checked"] and counts["rows checked"]


@pytest.mark.long
def test_a_seed_replays_its_operations(workshop, tmp_path_factory):
    setup, steps = Setup(1, False, {QUIET: 20, BUSY: 4, WRITER: 4, SERVER: 1}), ([], [])
    for each in steps:
        run.run(workshop, tmp_path_factory.mktemp("replay").resolve(), 104, setup, each.append)
    assert steps[0] == steps[1]


@pytest.mark.parametrize("table", Shop.OF_ITEM.values())
def test_the_oracle_notices_a_few_wrong_rows_in_the_scores(workshop, table):
    (path, contents), layout, random = workshop.library.get(Shop, 0), Shop.LAYOUTS[0], np.random.default_rng(0)
    rows = contents.rows[table].copy()
    rank = Rank(SimpleNamespace(kind=Shop), random, whole=True)
    rows[:10] = random_rows(table, random, 10)
    with coldrow.load(path, cache_size="1MiB") as served:
        answer = rank.ask(served)
    assert not rank.fault_in(answer, layout, contents)
    assert rank.fault_in(answer, layout, contents._replace(rows=contents.rows | {table: rows}))
