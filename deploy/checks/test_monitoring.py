"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes the sharded release."""

import contextlib
import json
import re
import urllib.parse

import numpy as np
import pytest
import yaml

import coldrow
from tests.support.servers import DIM, singles, wipe_rows

from .support import DEPLOY, Daemon, eventually, fetch, free_port, tool


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def ask(self, path, **parameters):
        return fetch(f"{self._url}/{path}?{urllib.parse.urlencode(parameters)}")["data"]

    def has_data(self, query):
        return any(series["value"][1] != "NaN" for series in self.ask("query", query=query)["result"])

    def rules(self):
        return {rule["name"]: rule for group in self.ask("rules")["groups"] for rule in group["rules"]}

    def raised(self):
        """Pending counts: its `for` is minutes."""
        return {name for name, rule in self.rules().items() if rule["state"] != "inactive"}


@pytest.fixture(scope="module")
def prometheus(sharded, tmp_path_factory):
    """The compose file's settings, with the targets, labels and rules that the operator would take from the chart."""
    release, folder, port = sharded[0], tmp_path_factory.mktemp("prometheus"), free_port()
    monitor = release.all("servicemonitors")["coldrow"]["spec"]
    ((name, service),) = (
        (name, candidate)
        for name, candidate in release.all("services").items()
        if monitor["selector"]["matchLabels"].items() <= candidate["metadata"]["labels"].items()
    )
    target = next(
        entry["targetPort"] for entry in service["spec"]["ports"] if entry["name"] == monitor["endpoints"][0]["port"]
    )
    labels = {
        "job": service["metadata"]["labels"][monitor["jobLabel"]],
        "namespace": release.namespace,
        "service": name,
    }
    config = yaml.safe_load((DEPLOY / "compose" / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    targets = [f"127.0.0.1:{release.ports[pod, target]}" for pod in release.behind(name)]
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets, "labels": labels}]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    (folder / "alerts.yaml").write_text(json.dumps(release.all("prometheusrules")["coldrow"]["spec"]))
    line = [tool("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address=127.0.0.1:{port}"]
    with Daemon(folder / "log", *line, cwd=folder) as daemon:
        client = Prometheus(port)
        daemon.wait_for(lambda: client.has_data(f"sum(up) == {len(targets)}"))
        yield client


def until_none_left(wanted, is_met, step):
    """Repeats `step` meanwhile, because a rate needs a counter that moves between two scrapes."""
    left = set(wanted)

    def none_left():
        step()
        left.difference_update(list(filter(is_met, left)))
        return not left

    with contextlib.suppress(AssertionError):
        eventually(none_left)
    assert not left


def test_every_query_has_data(sharded, prometheus):
    release, _, connect = sharded
    client, random = connect(*release.behind("coldrow")), np.random.default_rng(0)
    dashboard = json.loads(release.all("configmaps")["coldrow-dashboard"]["data"]["coldrow.json"])
    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        queries.append(selector.replace("}", f', {label}!=""}}'))
    values = {variable["name"]: variable["allValue"] for variable in variables} | {"__rate_interval": "1m"}
    queries = [re.sub(r"\$(\w+)", lambda match: values[match[1]], query) for query in queries]
    # The alerts that the next test cannot raise, without their thresholds.
    for name in (
        "SlowRequests",
        "SlowReads",
        "VersionsDiffer",
        "CompactionBehind",
        "ReplicaBehind",
        "UpdatesLag",
        "BadUpdates",
    ):
        query = prometheus.rules()[f"Coldrow{name}"]["query"]
        queries.append(re.sub(r" > [\d.]+$| offset \w+", "", query).replace(" < ", " <= "))

    def traffic():
        ids = singles([random.integers(1000), 10**9])
        client.predict(np.ones((2, 3), np.float32), {"user": ids, "item": ids})
        client.update({"item": ([7], np.ones((1, DIM), np.float32))})

    until_none_left(queries, prometheus.has_data, traffic)
    assert prometheus.raised() <= {"ColdrowSlowRequests", "ColdrowSlowReads"}


def test_faults_raise_their_alerts(sharded, prometheus):
    """It leaves the release broken, so it comes last."""
    release, _, connect = sharded
    client = connect(*release.behind("coldrow"))
    release.running["coldrow-shard-1-1", "server"].process.kill()
    for file in release.folder.glob("coldrow-shard-*/models/dlrm/1/*.rows"):
        wipe_rows(file)
    (release.folder / "coldrow-shard-0-1/models/broken/1").mkdir(parents=True)

    def traffic():
        for ids, error in [([3999], coldrow.ColdrowError), ([1] * 1001, coldrow.ResourceExhaustedError)]:
            with pytest.raises(error):
                client.lookup({"user": singles(ids), "item": singles(ids)})

    names = ("ServerDown", "CallsFailing", "Overloaded", "DamagedFile", "VersionFailed", "ShardCallsFailing")
    until_none_left(names, lambda name: f"Coldrow{name}" in prometheus.raised(), traffic)
    rules = prometheus.rules().values()
    assert {rule["health"] for rule in rules} == {"ok"}
    assert not any("error expanding" in alert["annotations"]["summary"] for rule in rules for alert in rule["alerts"])
