#!/usr/bin/env bash
# PyTorch's parallelisms on Plait, under torchrun on two hosts.
source testing/hosts/harness.sh
export PYTHONPATH=$PWD/pytorch/package.tree PYTHONDONTWRITEBYTECODE=1 HOME=$TEST_TMPDIR OMP_NUM_THREADS=1
python=$(<external/plait_torch/python)
script=$PWD/pytorch/tests/parallelisms.py

by_torchrun() {
  job '1 2' env -u MASTER_ADDR -u MASTER_PORT -u RANK -u WORLD_SIZE -u PLAIT_JOB_SECRET -u PLAIT_PLUGIN_PATH \
    "$python" -m torch.distributed.run \
    --nnodes=2 --nproc-per-node=1 '--node-rank=$RANK' --master-addr=10.77.0.1 --master-port=29500 "$@"
}

test_each_matches_a_single_process() {
  run 0 by_torchrun -m plait.launch "$script" "$TEST_TMPDIR/checkpoint"
  says_times 10 'matches on gloo, over shm+ucx'
}

run_tests
