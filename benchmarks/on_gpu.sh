#!/usr/bin/env bash
# Everything that needs a real GPU, most telling first. See docs/benchmarks.md.
# Usage: benchmarks/on_gpu.sh FOLDER [STEP...]    The steps are tests, speed, sanitizer, run, table.
# Without TVM, FOLDER must hold bundles from `gpu_gemm.py FOLDER --only pack`.
set -uo pipefail
folder=$(realpath -m "${1:?Give a folder for the results.}")
shift
cd "$(dirname "$0")/.." || exit 2
mkdir -p "$folder"

python -c 'import sys; from fusetune.cuda.driver import find_gpu; sys.exit(not find_gpu())' ||
  { echo "No NVIDIA GPU is visible." >&2; exit 2; }
has_tvm() { python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("tvm"))'; }
needs_tvm() { has_tvm || { echo "Not run: this step needs TVM."; return 1; }; }
real_tests=(python -m pytest -q -o addopts=--import-mode=importlib -k real) # in one process
kernel_tests=("${real_tests[@]}" tests/spaces/test_cuda_kernels.py)

step_tests() { "${kernel_tests[@]}" && if has_tvm; then "${real_tests[@]}" tests/spaces/test_mma.py tests/cli; fi; }
step_speed() {
  if has_tvm; then python benchmarks/gpu_gemm.py "$folder"; else python benchmarks/gpu_gemm.py "$folder" --only run; fi
}
step_sanitizer() {
  for tool in memcheck synccheck; do
    compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 "${kernel_tests[@]}" || return
  done
}
step_run() { needs_tvm && tune run gemm.yaml --results "$folder/results/gemm"; }
# More candidates, chosen by the cost model from what the speed step measured.
step_table() { needs_tvm && python benchmarks/gpu_gemm.py "$folder" --candidates 150 --seconds 900; }

failed=()
for step in ${*:-tests speed sanitizer run table}; do
  echo "== $step"
  "step_$step" 2>&1 | tee "$folder/$step.log" || failed+=("$step")
done
echo "Measurements are in $folder/results. Failed or not run: ${failed[*]:-nothing}."
[ ${#failed[@]} = 0 ]
