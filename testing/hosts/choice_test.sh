#!/usr/bin/env bash
# Which backend runs, and what it puts on the wire.
source testing/hosts/harness.sh

test_auto_takes_shm_within_a_host_and_ucx_between() {
  run 0 job '1 2 1 2' "$member" --split=abab
  says_times 4 'of 4 works with shm+ucx.'
  says_times 4 'part works with shm.'
  run 0 job '2 2' env MASTER_ADDR=10.77.0.2 "$member"
  says_times 2 'works with shm.'
}

test_auto_takes_gloo_if_one_rank_lacks_ucx() {
  run 0 job '1 1 2' sh -c '[ $RANK = 2 ] && export PLAIT_UCX_ROOT=/absent; exec "$0"' "$member"
  says_times 3 'works with shm+gloo.'
}

test_auto_needs_neither_engine_but_says_what_each_lacks() {
  cp "$tree"/lib/plait/libplait_{shm,ucx,gloo}.so .
  run 0 job '1 2' env PLAIT_PLUGIN_PATH="$PWD" PLAIT_UCX_ROOT=/absent "$member"
  says_times 2 'works with shm+mesh.'
  says 'which is slow' /absent/lib/libucp.so.0 gloo_engine.so
}

test_host_names_do_not_decide_who_shares_a_host() {
  run 0 job '1 2' unshare --uts sh -c 'hostname twin; exec "$0"' "$member"
  says_times 2 'works with shm+ucx.'
  run 0 job '1 1' unshare --uts sh -c 'hostname name$RANK; exec "$0"' "$member"
  says_times 2 'works with shm.'
}

test_shm_alone_says_that_it_cannot_span_hosts() {
  run 1 job '1 2' "$member" --backend=shm
  says_times 2 'shm needs all ranks on one host'
}

test_unequal_hosts_in_any_order() {
  local backend
  for backend in ucx gloo shm+gloo "SHM + $tree/lib/plait/libplait_ucx.so"; do
    run 0 job '3 1 2 3 2 3' env MASTER_ADDR=10.77.0.3 "$member" --backend="$backend"
    says_times 6 'of 6 works'
  done
}

# expect_bytes KIND COUNT PAYLOAD: neither host sends more than 1.05 times PAYLOAD, start-up included.
expect_bytes() {
  local before=(0 "$(bytes_sent 1 eth0)" "$(bytes_sent 2 eth0)") host sent most=0
  # With these pinned, the group sends nothing to measure them.
  run 0 job '1 2 1 2' env PLAIT_OPTIONS=latency_us=10,bandwidth=1G \
    "$member" --backend=shm+ucx --only="$1" --count="$2"
  for host in 1 2; do
    sent=$(($(bytes_sent $host eth0) - before[host]))
    echo "$1: host $host sent $sent bytes, for a payload of $3"
    most=$((sent > most ? sent : most))
  done
  ((most >= $3 && most * 100 <= $3 * 105)) || fail "$1 put $most bytes on the wire, for $3"
}

test_no_byte_enters_a_host_twice() {
  local mib=$((1 << 20))
  expect_bytes allreduce $((4 * mib)) $((16 * mib))
  expect_bytes broadcast $((4 * mib)) $((16 * mib))
  expect_bytes allgather $mib $((8 * mib))
  expect_bytes reduce_scatter $mib $((8 * mib))
}

run_tests
