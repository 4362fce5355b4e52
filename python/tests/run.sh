#!/usr/bin/env bash
# run.sh SCRIPT: a test of the package, under the Python that has NumPy, PyTorch and mypy.
export PYTHONPATH=$PWD/python/package.tree PYTHONDONTWRITEBYTECODE=1 OMP_NUM_THREADS=1
export HOME=$TEST_TMPDIR TMPDIR=$TEST_TMPDIR
exec "$(<external/plait_torch/python)" "$@" ${TESTBRIDGE_TEST_ONLY:+-k "$TESTBRIDGE_TEST_ONLY"}
