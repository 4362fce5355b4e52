#!/usr/bin/env bash
# A program, the suite and the benchmark, under the real mpirun and torchrun on two hosts.
source testing/hosts/harness.sh
mpich=$(<external/plait_mpich/prefix)
openmpi=$(<external/plait_openmpi/prefix)
pytorch=$(<external/plait_pytorch/prefix)
[[ -n $mpich && -n $openmpi && -n $pytorch ]] || skip_for_lack 'MPICH, Open MPI and PyTorch need micromamba, mamba or conda'
faulty=$PWD/testing/plugins/libplait_faulty.so
export HOME=$TEST_TMPDIR OMP_NUM_THREADS=1

by_mpirun() {
  MASTER_ADDR=host1 MASTER_PORT= across_by_mpirun "$openmpi" host1:2,host2:2 -n 4 -x MASTER_ADDR \
    -x PLAIT_JOB_SECRET -x PLAIT_PLUGIN_PATH "$@"
}

by_torchrun() {
  job '1 2' env -u MASTER_ADDR -u MASTER_PORT -u RANK -u WORLD_SIZE "$pytorch/bin/torchrun" \
    --nnodes=2 --nproc-per-node=2 '--node-rank=$RANK' --master-addr=10.77.0.1 --master-port=29500 \
    --no-python "$@"
}

by_slurm() { across_by_slurm '1 1 2 2' "$@"; }

# One launch does all three, since starting torchrun takes long. The suite kills and stops ranks.
joins() {
  run 0 "$1" sh -ec '"$0"; "$1" bench auto --sizes=64K --csv
    exec "$1" conform auto --filter=World,DTH-1,SIL-2 --report=report.json' "$member" "$plait"
  says_times 4 'of 4 works with shm+ucx.'
  says_times 1 'allreduce,65536,'
  says 'one-host/2:ok one-a-host/2:ok world/4:ok' 'on hosts of 2, 2 ranks' '12 passed, 0 failed'
  run 0 cat report.json
  says '"name": "host2"' '"placement": "one-a-host"'
}

test_the_mpi_backend_joins_mpiruns_job() {
  if ! output=$("$plait" info mpi 2>&1); then
    [[ -z ${PLAIT_REQUIRE_ALL:-} ]] || fail "$output"
    echo "SKIPPED: $output"
    return
  fi
  run 0 by_mpirun --mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include eth0 --mca btl_tcp_disable_family 6 \
    "$member" --backend=mpi
  says_times 4 'of 4 works with mpi.'
}

test_mpirun() { joins by_mpirun; }
test_slurm() { joins by_slurm; }
test_torchrun() { joins by_torchrun; }

# Rank 3 is lost in the first attempt, once it has worked. Every agent then starts its ranks afresh.
test_torchrun_through_a_restart() {
  run 0 by_torchrun --max-restarts=1 sh -c 'attempt=$TORCHELASTIC_RESTART_COUNT
    [ $attempt = 1 ] && exec "$0" --split=aabb
    [ $(printenv RANK) = 3 ] || { "$0" --ready=ready; exit 1; }
    "$0" --ready=ready & until [ -e ready ]; do sleep 0.05; done; kill -KILL $!; exit 1' "$member"
  says_times 8 'of 4 works'
  says_times 4 'part works with shm.'
}

test_a_failure_on_any_host_fails_the_job() {
  FAULT=corrupt run 1 across_by_slurm '1 1' "$plait" conform "$faulty" --filter=World
  says 'GRP-1 World with one-host/2 ranks' 'element 41' 'To run it again, launch: plait conform'
  run 2 by_slurm sh -c '[ $SLURM_PROCID -gt 1 ] && export PLAIT_UCX_ROOT=/absent; exec "$@"' - "$plait" conform ucx
  says 'on host2, the backend ucx cannot run here'
  run 2 by_slurm sh -c '[ $SLURM_PROCID = 2 ] || exec "$@"' - "$plait" conform ucx --timeout=2
  says 'have not arrived at tcp://host1:' ': 2'
  run 2 by_slurm "$plait" conform ucx --ranks=2
  says 'leave --ranks out'
}

test_plait_run_inside_and_around_mpiexec() {
  local mpiexec=("$mpich/bin/mpiexec" -hosts 127.0.0.1 -launcher fork)
  local alone=(on 1 env -u MASTER_ADDR -u MASTER_PORT -u PLAIT_JOB_SECRET)
  run 0 "${alone[@]}" "${mpiexec[@]}" -n 2 "$plait" run -n 3 -- "$member" --count=1
  says_times 6 'of 3 works'
  run 0 "${alone[@]}" "$plait" run -n 1 -- "${mpiexec[@]}" -n 2 "$member" --count=1
  says_times 2 'of 2 works'
  # One rank of each inner job has the rank and size of the outer one too.
  run 0 "${alone[@]}" "$plait" run -n 2 -- sh -c 'unset PLAIT_STORE_PORT MASTER_PORT; exec "$@" --count=$((RANK + 1))' - \
    "${mpiexec[@]}" -n 2 "$member"
  says_times 4 'of 2 works'
}

run_tests
