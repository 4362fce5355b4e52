#!/usr/bin/env bash
# Every connection between hosts 1 and 2 passes through a proxy, as in a service mesh.
source testing/hosts/harness.sh
command -v python3 >/dev/null || skip_for_lack 'it needs python3'
proxy=$PWD/testing/hosts/proxy.py
for host in 1 2; do
  on $host nft -f - <<<"table ip proxy { chain out { type nat hook output priority -100;
    meta mark != 1 ip daddr 10.77.0.$((3 - host)) meta l4proto tcp redirect to :15001; }; }" || skip 'this kernel has no NAT'
done

# await COMMAND...: until it succeeds.
await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || { fail "never true: $*" && return 1; }
    sleep 0.02
  done
}
logged() { (($(cat proxy[12].log | grep -c "$2") >= $1)); }

# start_proxies IDLE_SECONDS
start_proxies() {
  local host
  for host in 1 2; do
    : >proxy$host.log
    on $host sh -c 'echo $$ >"$0"; exec "$@"' proxy$host.pid python3 "$proxy" 15001 "$1" >>proxy$host.log &
    disown
  done
  await logged 2 listening
}
kill_proxies() { kill -KILL $(cat proxy[12].pid); }

# start_rank RANK SIZE HOST
start_rank() {
  RANK=$1 WORLD_SIZE=$2 on "$3" sh -c 'echo $$ >pid$RANK; exec "$@"' - "$member" --backend=gloo --count=100 \
    --ready=ready >>log 2>&1 &
}

test_idle_connections_are_made_again() {
  start_proxies 0.2
  start_rank 0 3 1
  start_rank 1 3 2
  # The proxy closes connections while rank 1 waits at the store, and then at rank 0's rendezvous
  # server.
  await logged 4 closed
  start_rank 2 3 1
  await test -e ready
  await logged $(($(cat proxy[12].log | grep -c closed) + 20)) closed
  output=$(<log)
  does_not_say 'ended'
  # The proxy hides the closed connection that would prove the death, but the others are a majority.
  kill -KILL "$(<pid1)"
  wait
  output=$(<log)
  says_times 2 'ended with peer_lost'
  says_times 2 'rank 1 died'
  says_times 2 'went on among 2'
  kill_proxies
}

test_closed_and_then_refused_is_no_death() {
  start_proxies 600
  start_rank 0 2 1
  start_rank 1 2 2
  await test -e ready
  kill_proxies
  wait
  output=$(<log)
  says_times 2 'died or is cut off'
  says_times 2 'needs a majority'
  does_not_say 'went on'
}

run_tests
