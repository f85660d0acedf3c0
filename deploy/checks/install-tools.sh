#!/usr/bin/env bash
# Installs the checks' programs from conda-forge into the folder given. A check whose program is missing is skipped.
set -euo pipefail

folder=$1
packages=(kubernetes-helm kubernetes-server etcd prometheus docker-compose)
mamba() { micromamba "$1" --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "${@:2}"; }

if ! command -v micromamba >/dev/null; then
    echo "WARNING: no micromamba. The deploy checks that need a program which is not on PATH are SKIPPED." >&2
    exit
fi
rm -rf "$folder"
if [ "$(uname -sm)" = "Linux x86_64" ]; then
    mamba create "${packages[@]}"
else
    mamba create
    for package in "${packages[@]}"; do
        mamba install "$package" >/dev/null 2>&1 ||
            echo "WARNING: cannot install $package for $(uname -sm). The checks that need it are SKIPPED." >&2
    done
fi
touch "$folder/.installed"
