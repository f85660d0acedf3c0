"""The compose file, as far as it goes without a container engine."""

import json
import os
from pathlib import Path

import yaml

import coldrow
from coldrow.process import ServerProcess
from tests.support.servers import command

from .support import DEPLOY, run


def test_the_services_fit_together(source, tmp_path):
    environment = os.environ | {"MODELS": str(source.folder)}
    text = run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json", env=environment)
    services = json.loads(text)["services"]
    mounts = {
        volume["target"]: Path(volume["source"]) if volume["type"] == "bind" else tmp_path
        for service in services.values()
        for volume in service["volumes"]
    }
    assert all(path.exists() for path in mounts.values())
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}

    scraping = yaml.safe_load(mounts["/etc/prometheus/prometheus.yml"].read_text())
    assert all(f"/etc/prometheus/{file}" in mounts for file in scraping["rule_files"])
    (provider,) = yaml.safe_load(mounts["/etc/grafana/provisioning/dashboards/coldrow.yaml"].read_text())["providers"]
    assert f"{provider['options']['path']}/coldrow.json" in mounts

    service = services["coldrow"]
    _, path, *flags = (mounts.get(word, word) for word in service["command"])
    settings = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)} | {"host": "127.0.0.1"}
    with (
        ServerProcess(path, memory=service["mem_limit"], **settings) as server,
        coldrow.Client(server.target) as client,
    ):
        source.check(client, 1)
        assert command(*service["healthcheck"]["test"][2:], COLDROW_TARGET=server.target).returncode == 0
