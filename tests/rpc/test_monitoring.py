"""Metrics, `coldrow status` and the log."""

import http.client
import json
import logging

import pytest

import coldrow
from coldrow.clients.admin import Metrics
from coldrow.system.logs import configure_logging
from tests.support.servers import ROOT, command, events, metrics, singles
from tests.support.shared_server import ODD_NAME, ODD_TABLE


def scrape(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.metrics_port)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def test_the_metrics_port_counts_requests_hits_and_reads(server):
    before = Metrics(scrape(server))
    with coldrow.Client(server.target, "items") as client:
        for _ in range(2):
            client.lookup({"item": singles([2000, 3000, 3500])})
        with pytest.raises(coldrow.InvalidArgumentError):
            client.lookup({"item": singles([4000])})
    now = Metrics(scrape(server))
    gained = now.since(before)

    statuses = gained.by("status", "requests_total", model="items", method="coldrow.v1.Inference/Lookup")
    assert statuses == {"OK": 2, "INVALID_ARGUMENT": 1}
    names = ("lookups", "cache_hits", "cache_misses", "ssd_reads")
    assert [gained.total(f"{name}_total", model="items", table="item") for name in names] == [6, 3, 3, 3]
    assert gained.by("stage", "stage_seconds_count", model="items") == {"decode": 2, "queue": 2, "sparse": 2}
    assert (gained.mean("batch_samples"), gained.mean("reads_per_request")) == (3, 1.5)
    assert gained.total("read_seconds_count") == 1
    assert 0 < now.total("cache_used_bytes") <= now.total("cache_size_bytes") == 8 << 20
    assert now.total("memory_bytes") > now.total("cache_used_bytes")
    assert now.by("version", "model_version", model="items", state="serving") == {"1": 1}


def test_odd_names_stay_text_and_unknown_ones_make_no_label(server):
    with coldrow.Client(server.target, ODD_NAME) as client:
        client.lookup({ODD_TABLE: singles([1])})
    with coldrow.Client(server.target, "made up") as client, pytest.raises(coldrow.NotFoundError):
        client.metadata()
    text = scrape(server)
    assert Metrics(text).by("table", "lookups_total", model=ODD_NAME) == {ODD_TABLE: 1}
    assert "\ncoldrow_forged" not in text and "made up" not in text
    assert events(server, "serving version", model=ODD_NAME)


def test_status_shows_the_figures(server, client, dlrm):
    client.predict(*dlrm.batch(20))
    result = command("status", "--target", server.target)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    lookups = metrics(server).total("lookups_total", model="dlrm", table="user")
    assert ["dlrm", "user", f"{lookups:,.0f}"] in [row[:3] for row in rows]
    assert "of 8.0 MiB" in result.stdout
    assert ODD_NAME in result.stdout and "\x1b" not in result.stdout

    idle = command("status", "--target", server.target, "--interval", "0.01").stdout
    assert ["dlrm", "user", "0", "-", "0"] in [line.split() for line in idle.splitlines()]


def test_every_metric_is_documented(server):
    page = (ROOT / "docs" / "serving.md").read_text()
    names = [line.split()[2] for line in scrape(server).splitlines() if line.startswith("# TYPE coldrow_")]
    assert names and [name for name in names if f"`{name.removeprefix('coldrow_')}`" not in page] == []


@pytest.mark.parametrize("style", ["text", "json"])
def test_a_name_cannot_forge_a_log_line(style, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("coldrow"), "level", logging.NOTSET)
    configure_logging(style, "info")
    logging.captureWarnings(False)
    logging.getLogger("coldrow").info("loaded", extra={"model": ODD_TABLE})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert json.loads(line)["model"] == ODD_TABLE if style == "json" else line.endswith(f"model={ODD_TABLE!r}")
