#!/usr/bin/env bash
# Everything that needs a GPU: the tests, each kernel under compute-sanitizer, and the benchmark.
# The time limits add up to under eight minutes. Every stage runs, and any that fails or runs out of
# time fails the whole.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH}
"$python" -c "import torch; print(torch.cuda.get_device_name())" || exit 1

failed=()
stage() {
  echo "== $1"
  timeout "$2" "${@:3}" || failed+=("$1")
}

stage tests 160 "$python" -m pytest -q -n auto --maxprocesses 12 --gpu
# Without the caching allocator, each tensor is an allocation whose bounds the sanitizer knows.
stage sanitizer 70 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
  compute-sanitizer --error-exitcode 1 "$python" tests/workload.py
stage benchmark 240 "$python" -m bench --device cuda --quick

[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}"; exit 1; }
