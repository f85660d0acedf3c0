#!/usr/bin/env bash
# Installs the clients that `make test` does without into the folder given. It needs Debian or Ubuntu on x86-64.
set -euo pipefail

folder=$1
rm -rf "$folder"
"${PYTHON:-python3}" -m venv "$folder"
pip() { "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

pip kserve==0.21.0
# This wheel has the program perf_analyzer, which links to CUDA's runtime and to libb64, though it needs no GPU.
pip --no-deps --target "$folder/triton" tritonclient==2.41.1 nvidia-cuda-runtime-cu12==12.6.77
(cd "$folder" && apt-get download -qq libb64-0d && dpkg-deb --extract libb64-0d*.deb b64)
mkdir "$folder/libraries"
cp "$folder"/b64/usr/lib/*/libb64.so.0d "$folder"/triton/nvidia/cuda_runtime/lib/libcudart.so.12 "$folder/libraries"
touch "$folder/.installed"
