#!/usr/bin/env bash
# The CLI on machines of each kind. Every GPU here is simulated.
source testing/harness/shell.sh
gpu=$PWD/testing/devices
mkdir "$TEST_TMPDIR/driver" && ln -s "$gpu/libcuda.so.1" "$TEST_TMPDIR/driver"
with_gpus() { LD_LIBRARY_PATH=$gpu SIMULATED_DEVICES=$1 "${@:2}"; }
with_driver_alone() { LD_LIBRARY_PATH=$TEST_TMPDIR/driver "$@"; }

expect_no_run() {
  run 2 "${@:2}" "$plait" info nccl
  says on_device "$1"
  for command in conform bench; do
    run 2 "${@:2}" "$plait" $command nccl
    says "$1"
  done
  run 2 "${@:2}" "$tree/libexec/plait/gpu_check"
  says "$1"
}

test_without_a_driver_it_says_so() {
  if /sbin/ldconfig -p | grep -q libcuda.so.1; then
    echo 'SKIPPED: one test takes a machine with no NVIDIA driver'
  else
    expect_no_run 'no NVIDIA driver' env
  fi
}

test_without_a_gpu_it_says_so() { expect_no_run 'no simulated device' with_gpus 0; }

test_a_thread_for_each_call_is_refused() { NCCL_COMM_BLOCKING=0 expect_no_run NCCL_COMM_BLOCKING with_gpus 1; }

test_staging_needs_no_nccl() {
  PLAIT_NCCL_ROOT=/absent run 2 with_driver_alone "$plait" info nccl
  says /absent/lib/libnccl.so.2 'install NCCL'
  PLAIT_NCCL_ROOT=/absent run 0 with_driver_alone "$plait" conform shm --provider=nccl --ranks=2 --level=smoke --filter=COL-3
}

test_a_python_package_takes_the_nccl_of_its_environment() {
  local place site=env/lib/python3.12/site-packages
  mkdir -p $site/{plait,nvidia/nccl/lib} && cp -rL "$tree" $site/plait/_native
  for place in env/lib $site/nvidia/nccl/lib; do
    cp "$gpu/libnccl.so.2" "$place"
    LD_DEBUG=libs run 0 with_driver_alone $site/plait/_native/bin/plait info nccl
    [[ $(sed -n 's/.*calling init: \(.*libnccl.*\)/\1/p' <<<"$output") -ef $place/libnccl.so.2 ]] ||
      fail "it did not load the one in $place"
  done
}

test_the_real_nccl_has_what_is_looked_up() { run 0 with_driver_alone "$plait" info nccl; }

# The toolkit's stub of the driver has every symbol, and fails only when it is started.
test_the_real_driver_has_what_is_looked_up() {
  for stub in "$CUDA_PREFIX"/{lib*,lib/*}/stubs/libcuda.so; do
    [[ -f $stub ]] && ln -s "$stub" libcuda.so.1 && break
  done
  if [[ ! -e libcuda.so.1 ]]; then
    echo "SKIPPED: one test takes the driver's stub, and the toolkit in $CUDA_PREFIX has none"
    return
  fi
  LD_LIBRARY_PATH=$PWD run 2 "$plait" info nccl
  says 'CUDA cannot find a GPU'
}

test_the_core_supplies_what_an_old_nccl_lacks() {
  PLAIT_NCCL_ROOT=$gpu/old run 0 with_driver_alone "$plait" conform nccl --ranks=3 --level=smoke --filter=COL-6,COL-7,COL-9
}

test_sizes_beyond_the_devices_are_not_run() {
  run 0 with_gpus 2 "$plait" conform nccl --ranks=2,3 --filter=World --report=r.json
  says '2:ok 3:not-run' '2 cuda devices (simulated GPU)' '1 passed, 0 failed, 0 skipped, 1 not run'
  run 0 cat r.json
  says '"not_run": 1' simulated
  run 2 with_gpus 2 "$plait" conform nccl --ranks=3 --filter=World
  run 2 with_gpus 2 "$plait" conform nccl --devices=0,2
  says '--devices has "2"'
  run 1 with_gpus 2 "$plait" conform nccl --ranks=2 --devices=1,1 --filter=World
  says 'same simulated GPU'
  run 2 with_gpus 2 "$plait" bench nccl --ranks=3
  says '2 cuda devices'
}

test_auto_conforms_on_cuda_memory() {
  run 0 with_gpus 8 "$plait" conform auto --provider=nccl --ranks=3 --level=smoke \
    --filter='COL-3,P2P-1,P2P-10,DEV-[4-7],DIS-[136],DTH-[128],REC-[14],SIL-[12],GRP-[47]'
}

test_the_benchmark_checks_every_operation() {
  run 0 with_gpus 2 "$plait" bench nccl --ops=all --sizes=4K
  says 'simulated GPU' sendrecv
}

test_gpu_check_on_one_gpu() {
  FILTER=COL-3 SIZES=4096 run 0 with_gpus 1 "$tree/libexec/plait/gpu_check" "$tree" .
  run 0 cat report.txt
  says 'one-host/2:ok' 'shm 0.1.0: PARTIAL RUN' 'on 1 cuda device (simulated GPU)' 'allgather         4096'
  says 'two      passed' 'many     not run' 'only in a bundle'
  FILTER=COL-3 run 2 with_gpus 1 "$tree/libexec/plait/gpu_check" --parts=one,three "$tree" .
  says 'no part "three"'
  FILTER=nothing run 1 with_gpus 1 "$tree/libexec/plait/gpu_check" --parts=one "$tree" .
  says 'one      FAILED' 'two      passed'
  (($(du -sLm "$tree" | cut -f1) < 40)) || fail 'the installed tree is not under 40 MB'
}

run_tests
