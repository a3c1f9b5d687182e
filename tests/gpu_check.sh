#!/usr/bin/env bash
# What needs a GPU, in stages that can be run alone: bash tests/gpu_check.sh [STAGE ...]
# Every stage runs, and one that fails or runs out of time fails the whole.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH}

limited() { timeout "${SECONDS_A_STAGE:-300}" "$@"; }

# Every hot call once, which shows within a minute whether the kernels work at all.
stage_smoke() { limited "$python" tests/support/workload.py; }
stage_tests() { limited "$python" -m pytest -q -n auto --maxprocesses 12 --gpu; }
# Without the caching allocator, each tensor is an allocation whose bounds the sanitizer knows.
stage_sanitizer() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --error-exitcode 1 \
    "$python" tests/support/workload.py
}
stage_host() { limited "$python" -m bench host --device cuda --quick; }
stage_benchmark() {
  limited "$python" -m bench windows episodes priorities clips --device cuda --quick
}
stage_example() { limited "$python" examples/train_world_model.py --updates 300; }

[ $# -gt 0 ] || set -- smoke tests sanitizer host benchmark example
for stage in "$@"; do
  declare -F "stage_$stage" >/dev/null || { echo "there is no stage named $stage"; exit 2; }
done
"$python" -c "import torch; print(torch.cuda.get_device_name())" || exit 1

failed=()
for stage in "$@"; do
  echo "== $stage"
  "stage_$stage" || failed+=("$stage")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}"; exit 1; }
