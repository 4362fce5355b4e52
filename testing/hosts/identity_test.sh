#!/usr/bin/env bash
# Jobs never mix, under real launchers that run side by side or inside each other.
source testing/hosts/harness.sh
mpich=$(<external/plait_mpich/prefix)
openmpi=$(<external/plait_openmpi/prefix)
[[ -n $mpich && -n $openmpi ]] || skip_for_lack 'MPICH and Open MPI need micromamba, mamba or conda'
unset MASTER_ADDR MASTER_PORT PLAIT_JOB_SECRET
export HOME=$TEST_TMPDIR

mpiexec=("$mpich/bin/mpiexec" -hosts 127.0.0.1 -launcher fork)
mpirun=("$openmpi/bin/mpirun" --allow-run-as-root --oversubscribe --bind-to none)

# Job A's rank 1 comes only when job B has ended. The jobs' counts differ, so a mix would fail.
overlap() {
  mkfifo go
  on 1 "${mpiexec[@]}" -n 2 sh -c '[ $PMI_RANK = 0 ] || read _ <go; exec "$@"' - "$member" --count=1 </dev/null >a.log 2>&1 &
  until on 1 ss -xlH | grep -q @plait/; do sleep 0.02; done
  "$@"
  echo >go
  wait $! || fail "job A failed: $(<a.log)"
}

test_two_mpich_jobs_start_at_once() {
  overlap run 0 on 1 "${mpiexec[@]}" -n 2 "$member" --count=2
  says_times 2 'of 2 works'
}

test_two_mpich_jobs_on_one_port_do_not_mix() {
  MASTER_PORT=29500 overlap run 1 on 1 "${mpiexec[@]}" -n 2 sh -c '[ $PMI_RANK = 0 ] || exec "$@"' - "$member" --count=2
  says 'another job is starting at the same store'
}

test_mpi_inside_a_pod() {
  local pod
  for pod in 'RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost' 'RANK=1 WORLD_SIZE=2 MASTER_ADDR=10.77.0.3 MASTER_PORT=23456'; do
    run 0 on 1 env $pod "${mpirun[@]}" -n 3 "$member" --count=1
    says_times 3 'of 3 works'
    run 0 on 1 env $pod "${mpiexec[@]}" -n 3 "$member" --count=1
    says_times 3 'of 3 works'
  done
}

# As in a sweep of hyperparameters.
test_a_script_makes_each_rank_a_job_of_its_own() {
  run 0 on 1 "${mpiexec[@]}" -n 2 sh -c 'RANK=0 WORLD_SIZE=1 "$@"; exit $?' - "$member" --count=1
  says_times 2 'rank 0 of 1 works'
}

run_tests
