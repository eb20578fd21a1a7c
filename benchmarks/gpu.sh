#!/usr/bin/env bash
# Tests and times the ops and the learners on a GPU within ten minutes. Arguments go to the timings.
set -u
cd "$(dirname "$0")/.."
python -c "import torch; assert torch.cuda.is_available(), 'no GPU'" || exit 1

exit_status=0
# `-W default`: a GPU image's older libraries have deprecations of their own.
run_pytest() { timeout -s INT "$1" python -m pytest -q --tb=short -W default "${@:2}" || exit_status=1; }

# Compilation takes most of the time, so it runs on all cores before anything is timed.
OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 run_pytest 260 -n logical \
  tests/ops tests/backbones/test_gpu_path.py tests/learners \
  benchmarks/test_ops.py --brief --compile-only \
  -k "not torch_backend and not interpreter and not matmul_peak and not simulated"
run_pytest 150 benchmarks/test_ops.py --brief --benchmark-quiet "$@"
run_pytest 180 benchmarks/test_session.py "$@"
exit $exit_status
