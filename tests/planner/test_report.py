"""A plan's text and page say what to set, and what was understood of the trace."""

import re

import pytest

import coldrow
from coldrow.sizes import parse_size
from coldrow.workload.traces.reader import Trace
from tests.support.bundles import weights


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    coldrow.export_tables(folder / "m", [coldrow.Table("t", weights(1000, 8))])
    (trace := folder / "<i>.csv").write_text("<b>\n" + "".join(f"{n}\n" for n in range(500)))
    return coldrow.plan(folder / "m", "1.5GB", storage={"t": "ssd"}, trace=trace), trace


def test_the_flags_that_it_names_are_those_of_the_plan(planned):
    plan, _ = planned
    for shown in (str(plan), plan.to_html()):
        ((memory, cache),) = re.findall(r"Set --memory (\S+) and --cache-size (\S+),", shown)
        assert parse_size(memory) == plan.memory
        assert 0.99 * plan.cache_size < parse_size(cache) <= plan.cache_size
    cache_items = [item.bytes for item in plan.estimate.memory if "row cache" in item.name.lower()]
    assert sum(cache_items) == plan.cache_size


def test_it_shows_the_traces_summary(planned):
    plan, trace = planned
    assert str(plan).startswith(str(Trace(trace, ["t"]).summarize()))
    assert "&lt;i&gt;.csv" in plan.to_html() and "&#x27;&lt;b&gt;&#x27;" in plan.to_html()
