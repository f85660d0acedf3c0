import re
from collections import Counter

import numpy as np
import pytest

from coldrow.clients.load import page, summary
from coldrow.clients.load.results import Report, ServerCost, Step
from coldrow.clients.load.search import MAX_STEPS, bisect_rate
from coldrow.clients.load.sender import Histogram, Tally
from coldrow.workload.traffic import Traffic


def step_at(rate, latency=0.01, lag=0.0, errors=0, **more):
    tally = Tally(statuses=Counter(OK=1000, UNAVAILABLE=errors), completed=1000, seconds=1, **more)
    tally.latency.add(latency)
    tally.lag.add(lag)
    return Step.of(rate, None, [tally], ServerCost(hit_rate=0.5))


def report_of(steps, **more):
    names = {"created": "", "target": "t", "model": "m", "method": "predict", **more}
    return Report(**names, version=1, traffic=Traffic(), processes=1, connections=1, steps=steps)


def test_quantiles_are_those_of_the_durations():
    durations, histogram = np.random.default_rng(0).lognormal(-5, 1, 5000), Histogram()
    for seconds in durations:
        histogram.add(seconds)
    for share in (0.5, 0.99, 1):
        exact = 1e3 * np.quantile(durations, share, method="inverted_cdf")
        assert histogram.quantile_ms(share) == pytest.approx(exact, rel=0.003)


@pytest.mark.parametrize("start", [300, 1000, 5000])
@pytest.mark.parametrize("failure", [{"latency": 0.1}, {"errors": 1}, {"behind": 100}])
def test_the_search_ends_just_below_capacity(start, failure):
    best = bisect_rate(lambda rate: step_at(rate, **failure if rate > 1234 else {}), 60, start)
    assert 1234 / 1.05 <= best.rate <= 1234


@pytest.mark.parametrize("latency", [0.001, 1])
def test_the_search_is_bounded(latency):
    tried = []
    best = bisect_rate(lambda rate: tried.append(rate) or step_at(rate, latency), 60, 100)
    assert len(tried) == MAX_STEPS
    assert (best is None) == (latency == 1)


@pytest.mark.parametrize(
    ("symptom", "reason"),
    [({"behind": 1000}, "never sent 50%"), ({"lag": 0.08, "latency": 0.1}, "80 ms late"), ({"cpu_seconds": 1}, "core")],
)
def test_a_limit_of_the_client_is_told_apart(symptom, reason):
    slow_server, slow_client = step_at(200, latency=0.5, lag=0.01), step_at(200, **symptom)
    assert slow_server.client_limit is None
    assert reason in slow_client.client_limit
    for step, bound in ((slow_server, "errors: 100"), (slow_client, "at least 100")):
        assert bound in summary.verdict(report_of([step_at(100), step], p99_bound_ms=60, best_rate=100))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, "kept up with the highest rate that was sent: 1,000 requests/s, at 2,000/s.*not its limit"),
        ({"errors": {"UNAVAILABLE": 1}}, "^Highest throughput of these steps: 1,000 requests/s[^.]*[.0-9]* ms.$"),
        ({"succeeded": 2000}, "^Highest throughput of these steps"),
    ],
)
def test_a_rate_that_was_only_offered_is_not_called_the_highest_throughput(change, said):
    assert re.search(said, summary.verdict(report_of([step_at(2000).model_copy(update=change), step_at(100)])))


def test_the_page_escapes_text_and_fetches_nothing():
    text = "<script>$title</script>"
    step = step_at(100, errors=1, examples={"UNAVAILABLE": text})
    html = page.render(report_of([step, step_at(200)], model=text, target=text, notes=[text]))
    assert html.count("&lt;script&gt;$title") == 5
    assert html.count("<svg") == 3
    assert not re.search(r"<script|src=|href=|url\(|@import", html)
    assert "No request succeeded" in page.render(report_of([]))
