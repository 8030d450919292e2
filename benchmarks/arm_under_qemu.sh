#!/usr/bin/env bash
# Tune for aarch64 on TVM's own server, emulated by qemu-user. The times mean nothing.
# On Debian: apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
# usage: uv run benchmarks/arm_under_qemu.sh FOLDER [PORT]
set -euo pipefail
examples=$(realpath "$(dirname "$0")/../examples")
mkdir -p "$1" && cd "$1"
port=${2:-19090}

# Debian's arm64 Python and TVM's aarch64 wheel, unpacked here. The system is left as it is.
if [ ! -d root ]; then
  mkdir -p apt/lists/partial apt/archives/partial && touch apt/status
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=1
    -o "Dir::State=$PWD/apt" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
  for package in apt/archives/*.deb; do dpkg-deb --extract "$package" unpacked; done
  version=$(readlink unpacked/usr/bin/python3)
  uv pip install --quiet --target unpacked/site --python-version "${version#python}" \
    --python-platform aarch64-manylinux_2_34 'apache-tvm[rpc]==0.27.*' apache-tvm-ffi==0.1.14.post1
  mv unpacked root
fi

# `python -m tvm.exec.rpc_server` starts a second Python, which would need qemu set up in the kernel.
PYTHONPATH=$PWD/root/site PYTHONHOME=$PWD/root/usr qemu-aarch64 -L root root/usr/bin/python3 -c "
from tvm.rpc.server import PopenRPCServerState as Server
Server('127.0.0.1', $port, $port + 1)" >server.log 2>&1 &
server=$!
trap 'kill $server' EXIT
until grep -qs 'bind to' server.log; do kill -0 $server && sleep 1; done

tune_on_arm() {
  printf '%s\n' "workload: $2" "target: {kind: cpu, triple: aarch64-linux-gnu, cc: aarch64-linux-gnu-gcc}" \
    "runner: {kind: rpc, host: 127.0.0.1, port: $port}" "search: {trials: $3}" >"$1.yaml"
  tune run "$1.yaml"
  tune export "$1.yaml" --out "$1"
  aarch64-linux-gnu-readelf --file-header "$1/kernel.so" | grep AArch64
}
tune_on_arm gemm '{op: gemm, m: 45, n: 67, k: 33, epilogue: [bias, gelu]}' 8
tune_on_arm model "{op: graph, relax: '$examples/two_matmuls.py:Model'}" 4
