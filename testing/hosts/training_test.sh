#!/usr/bin/env bash
# plait.ddp.heal across hosts, with no launcher but the variables that a pod would get.
source testing/hosts/harness.sh
source testing/hosts/lives.sh
export PYTHONPATH=$PWD/pytorch/package.tree PYTHONDONTWRITEBYTECODE=1 OMP_NUM_THREADS=1 MASTER_ADDR=host1
program=("$(<external/plait_torch/python)" "$PWD/testing/hosts/trainer.py")

# replace NAME HOST RANK [VARIABLE=VALUE]...
replace() { start "$1" "$2" RANK="$3" WORLD_SIZE=3 PLAIT_RESTART_COUNT=1 "${@:4}"; }

finish_alike() {
  local name
  touch enough
  for name in "$@"; do becomes "$name" 'matches one process'; done
  (($(tail -qn1 "$@" | sort -u | wc -l) == 1)) || fail "the weights differ:"$'\n'"$(tail -n1 "$@")"
}

test_every_rank_is_replaced_in_turn() {
  start_job a '1 2 3'
  becomes a2 'rank 2 of 3'
  end a0
  becomes a2 'rank 1 of 2'
  replace b0 1 0
  becomes b0 'rank 0 of 3'
  end a2
  replace b2 2 2
  becomes b2 'rank 2 of 3'
  end a1
  replace b1 3 1
  becomes b1 'rank 1 of 3'
  finish_alike b0 b1 b2
}

test_a_job_outlives_the_host_of_its_address() {
  start_job a '1 2 3'
  becomes a2 'rank 2 of 3'
  cut_off 1
  becomes a2 'rank 1 of 2'
  becomes a0 'majority'
  replace b0 2 0 MASTER_ADDR=host3
  becomes b0 'rank 0 of 3'
  reconnect 1
  finish_alike b0 a1 a2
}

run_tests
