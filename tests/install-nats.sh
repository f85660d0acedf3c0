#!/usr/bin/env bash
# Installs Debian's nats-server, and iproute2 for the network namespaces of `make log-faults`.
# Without nats-server, `make test` skips the tests that need it.
set -euo pipefail

PATH=$PATH:/usr/sbin
if command -v nats-server >/dev/null && command -v ip >/dev/null; then
    exit
fi
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "WARNING: install nats-server and iproute2 yourself. The tests that need them are SKIPPED or fail." >&2
    exit
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends nats-server iproute2
