#!/usr/bin/env bash
# 192 real ranks, 64 a host, all talking to each other under Linux's default limits.
source testing/hosts/harness.sh
all_pairs=$PWD/testing/hosts/all_pairs
recent=$(<external/plait_ucx_1_22/prefix)
ulimit -Sn 1024 && ulimit -Hn 4096 || exit 1

test_every_pair_talks() {
  local root places=$(printf '1 %.0s' {1..64}; printf '2 %.0s' {1..64}; printf '3 %.0s' {1..64})
  for root in '' "$recent"; do
    PLAIT_UCX_ROOT=$root run 0 job "$places" "$all_pairs" --timeout_ms=300000
    says 'done with shm+ucx'
    echo "$output"
    # At two descriptors for each of the 832 more far peers, 1,024 ranks would still fit.
    (($(grep -oP 'descriptors=\K\d+' <<<"$output") + 2 * 832 < 4096)) || fail 'too many descriptors'
  done
}

run_tests
