#!/usr/bin/env bash
# Slow and cut links. With a cut, no process dies, so only a majority may go on.
source testing/hosts/harness.sh

# cut_during PLACES HOST BACKEND [HOW]: cuts HOST off in the middle of the job.
cut_during() {
  rm -f ready
  mkfifo ready
  (timeout 60 cat ready >/dev/null && "${4:-cut_off}" "$2") &
  run 1 job "$1" "$member" --backend="$3" --ready=ready
  wait
  reconnect "$2"
}

# names RANKS FAR: each of RANKS timed out, and named FAR.
names() {
  local rank
  for rank in $1; do
    grep -q "^rank $rank ended with timeout: .*; $2 did not respond" <<<"$output" ||
      fail "rank $rank does not name $2 in:"$'\n'"$output"
  done
}

test_neither_half_goes_on() {
  cut_during '1 1 2 2' 2 shm+ucx
  names '0 1' 'ranks 2, 3'
  names '2 3' 'ranks 0, 1'
  says_times 4 'needs a majority'
  does_not_say 'went on'
}

test_the_majority_goes_on() {
  local backend
  for backend in shm+gloo shm+ucx; do
    cut_during '1 2 2 3 3 3' 2 $backend
    names '0 3 4 5' 'ranks 1, 2'
    names '1 2' 'ranks 0, 3-5'
    says_times 4 "went on among 4 with $backend"
    says_times 2 'needs a majority'
  done
}

test_a_reset_is_no_death() {
  cut_during '1 2' 2 auto reset_at
  says_times 2 'needs a majority'
  does_not_say 'went on'
  cut_during '1 2 2 3 3' 2 auto reset_at
  says_times 3 'went on among 3'
  says_times 2 'needs a majority'
}

test_a_minority_stays_out_after_the_majority_has_finished() {
  local rank pids=()
  mkfifo ready late healed{0,1}
  for rank in 0 1; do
    RANK=$rank WORLD_SIZE=3 on 1 "$member" --ready=ready --exit_after=healed$rank >>majority 2>&1 &
    pids+=($!)
  done
  RANK=2 WORLD_SIZE=3 on 2 "$member" --ready=ready --shrink_after=late >minority 2>&1 &
  timeout 60 cat ready >/dev/null
  reset_at 2
  until (($(grep -c 'went on among 2' majority) == 2)); do sleep 0.02; done
  reconnect 2
  echo >healed0 && echo >healed1
  wait "${pids[@]}"
  echo >late
  wait
  output=$(<minority)
  says 'cannot shrink'
}

# Rank 0 could live on in another group, so rank 1 may not go on alone for having missed its goodbye.
test_closing_a_group_is_no_death() {
  mkfifo ready late
  RANK=1 WORLD_SIZE=2 on 2 "$member" --backend=gloo --ready=ready --shrink_after=late >second 2>&1 &
  (timeout 60 cat ready >/dev/null && mute 1) &
  RANK=0 WORLD_SIZE=2 run 1 on 1 "$member" --backend=gloo --ready=ready
  echo >late
  wait
  reconnect 1
  output=$(<second)
  says 'needs a majority'
}

# No survivor shares the dead ranks' host, and the one survivor is not a majority.
test_the_death_of_a_whole_host_is_proven() {
  rm -f ready && mkfifo ready
  (timeout 60 cat ready >/dev/null && kill -KILL $(cat pid[123])) &
  run 137 job '1 2 2 2' sh -c 'echo $$ >pid$RANK; exec "$@"' - "$member" --ready=ready
  wait
  says 'rank 0 ended with peer_lost' ' died; ' 'rank 0 went on among 1'
}

test_control_connections_have_keepalive() {
  rm -f ready && mkfifo ready
  (timeout 60 cat ready >/dev/null && on 1 ss -tnoH state established >sockets && kill -KILL "$(<pid1)") &
  run 137 job '1 2' sh -c 'echo $$ >pid$RANK; exec "$@"' - "$member" --backend=gloo --ready=ready
  wait
  (($(grep -c keepalive sockets) >= 3)) || fail "no keepalive in $(<sockets)"
}

test_a_slow_link_loses_no_send_that_was_complete() {
  local backend
  on 1 tc qdisc add dev eth0 root tbf rate 8mbit burst 16k latency 2s 2>/dev/null ||
    { echo 'SKIPPED: this kernel cannot slow a link' && return; }
  for backend in gloo ucx; do
    run 0 job '1 2' "$member" --backend=$backend --count=1 --burst=3
    run 0 job '1 2' "$member" --backend=$backend --count=1 --burst=6
  done
  # The message takes much longer than the grace period that a receive gets after its sender leaves.
  run 0 job '1 2' "$member" --backend=ucx --count=1 --burst=1 --burst_bytes=2000000
  on 1 tc qdisc delete dev eth0 root
}

run_tests
