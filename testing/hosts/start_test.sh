#!/usr/bin/env bash
# Start-up across hosts.
source testing/hosts/harness.sh

# works ARGUMENTS...: for `env`, before the program. Both engines must find their way.
works() {
  local backend
  for backend in shm+ucx shm+gloo; do
    run 0 job '1 2 1 3' env "$@" --backend=$backend --count=1000
    says_times 4 "works with $backend."
  done
}

test_ipv6_literals() {
  works MASTER_ADDR=fd77::1 "$member"
  works 'MASTER_ADDR=[fd77::1]' "$member"
  works "$member" '--rendezvous=tcp://[fd77::1]:29400'
}

test_a_name_that_its_own_host_maps_to_loopback() { works MASTER_ADDR=host1 "$member"; }

test_every_address_of_a_name_is_tried() {
  local host
  for host in 1 2 3; do
    printf '%s many\n' fd99::9 10.88.0.$((host == 1 ? 1 : 3)) 10.88.0.1 >>"$HOSTS_DIRECTORY/hosts$host"
  done
  echo 'multi on' >host.conf
  works RESOLV_HOST_CONF="$PWD/host.conf" MASTER_ADDR=many "$member"
}

test_under_kubernetes_a_name_may_come_late() {
  export MASTER_ADDR=late WORLD_SIZE=2
  RANK=1 run 1 on 2 "$member"
  says 'cannot resolve the host "late"'
  echo '10.77.0.1 late' >>"$HOSTS_DIRECTORY/hosts1"
  RANK=1 KUBERNETES_SERVICE_HOST=set on 2 "$member" >/dev/null &
  # Rank 0 waits in vain once, so that rank 1 is sure to have asked too early.
  RANK=0 run 1 on 1 "$member" --timeout_ms=500
  echo '10.77.0.1 late' >>"$HOSTS_DIRECTORY/hosts2"
  RANK=0 run 0 on 1 "$member"
  wait
  export MASTER_ADDR=10.77.0.1
}

test_a_file_store_needs_no_address() { works -u MASTER_ADDR "$member" --rendezvous="file://$PWD/store"; }

test_a_file_store_survives_a_job_that_died_on_another_host() {
  local store=--rendezvous=file://$PWD/store leader
  unset MASTER_ADDR
  RANK=0 WORLD_SIZE=2 on 3 sh -c 'echo $$ >pid; exec "$@"' - "$member" "$store" &
  until grep -qs ticket store; do sleep 0.01; done
  kill -KILL "$(<pid)"
  wait 2>/dev/null
  run 1 on 2 env RANK=1 WORLD_SIZE=2 "$member" "$store" --timeout_ms=300
  says "$PWD/store" 'left from an earlier job' 127.0.0.1:
  works "$member" "$store"
  export MASTER_ADDR=10.77.0.1
}

test_interface_chooses_the_network() {
  local before=$(bytes_sent 2 eth0) other=$(bytes_sent 2 eth1) backend
  for backend in shm+ucx shm+gloo; do
    run 0 job '1 2' "$member" --backend=$backend --options=interface=eth1
  done
  (($(bytes_sent 2 eth0) - before < 50000)) || fail "eth0 carried more than the store's traffic"
  (($(bytes_sent 2 eth1) - other > 5000000)) || fail 'eth1 did not carry the data'
}

test_loopback_is_never_advertised_across_hosts() {
  run 1 job '1 1 2' sh -c '[ $RANK = 1 ] && export PLAIT_OPTIONS=interface=lo; exec "$0"' "$member"
  says_times 3 'rank 1 is set to listen on loopback, but ranks 0 and 2 are on different hosts'
  run 1 job '1 2' env -u PLAIT_JOB_SECRET MASTER_ADDR=localhost "$member" --timeout_ms=500
  says 'rank 1 never arrived' 'or set PLAIT_JOB_SECRET' 'tcp://localhost:29500' 'the address is loopback'
}

test_no_name_server_is_asked() {
  echo 'nameserver 10.77.0.3' >resolv.conf
  on 2 mount --bind "$PWD/resolv.conf" /etc/resolv.conf
  on 2 nft -f - <<<'table inet dns { chain out { type filter hook output priority 0; th dport 53 counter reject; }; }'
  works "$member"
  run 0 on 2 nft list table inet dns
  says 'packets 0 '
  # Shows that the counter would have noticed a lookup.
  run 2 on 2 getent hosts 10.77.0.77
  run 0 on 2 nft list table inet dns
  does_not_say 'packets 0 '
}

test_mistakes_are_named_on_every_host() {
  run 1 job '1 2 3' sh -c 'RANK=$((RANK > 0)) exec "$0"' "$member"
  says_times 3 'two processes claim rank 1, at 10.77.0.'
  run 1 job '1 2' sh -c 'WORLD_SIZE=$((2 + RANK)) exec "$0"' "$member"
  says_times 2 'rank 1 says that the size is 3 but rank 0 says 2'
  run 1 job '1 2' env WORLD_SIZE=4 "$member" --timeout_ms=1000
  says_times 2 'ranks 2, 3 never arrived'
  run 1 job '1 2' "$member" --options=interface=10.77.0.1
  says_times 2 'cannot listen on 10.77.0.1:0'
  says 'rank 1 cannot join' 'use an address of this host'
}

# Kubeflow gives rank 0 this address.
test_rank_0_alone_may_call_itself_localhost() {
  works sh -c '[ $RANK = 0 ] && export MASTER_ADDR=localhost; exec "$@"' - "$member"
}

# Host 1 has no route to the Service's address. The others' packets for it are turned toward host 1.
test_rank_0_may_be_behind_a_service() {
  local host
  for host in 2 3; do
    on $host ip route add 10.96.0.10 dev eth0
    on $host nft -f - <<<'table ip service {
      chain out { type nat hook output priority -100; ip daddr 10.96.0.10 dnat to 10.77.0.1; }
    }' || { echo 'SKIPPED: this kernel has no NAT' && return; }
  done
  run 0 job '1 2 3' env MASTER_ADDR=10.96.0.10 "$member" --count=1000
  says_times 3 'of 3 works'
}

run_tests
