#!/usr/bin/env bash
# "auto" connects wherever TCP does, on the system's UCX and on a recent one.
source testing/hosts/harness.sh
all_pairs=$PWD/testing/hosts/all_pairs
recent=$(<external/plait_ucx_1_22/prefix)
[[ -n $recent ]] || skip_for_lack 'UCX 1.22 needs micromamba, mamba or conda'
export MASTER_ADDR=10.55.0.1 PLAIT_DEBUG=1

# Joins hosts 1 and 2 by a new cable, `wire`, and runs a script on each. There $1 is the host's
# number, and $2 the other's.
lay_out() {
  on 1 ip link delete wire 2>/dev/null
  ip link add name wire netns "$(<"$HOSTS_DIRECTORY/host1")" type veth \
    peer name wire netns "$(<"$HOSTS_DIRECTORY/host2")"
  on 1 ip link set wire up && on 2 ip link set wire up && on 1 sh -ec "$1" - 1 2 &&
    on 2 sh -ec "$1" - 2 1 || fail 'cannot lay out the network'
}
plain='ip address add 10.55.0.$1/24 dev wire'

# on_each_ucx FUNCTION ARGUMENTS...
on_each_ucx() {
  "$@"
  PLAIT_UCX_ROOT=$recent "$@"
}

# takes BACKEND TEXT [PREFIX...]: three ranks work on what "auto" takes, and its log has the text.
takes() {
  run 0 job '1 1 2' "${@:3}" "$member" --count=20000
  says_times 3 "works with $1."
  says_times 3 ": auto takes $1, which has connected"
  says "$2"
}

# refuses TEXT: ucx, asked for by name, fails on every rank before its deadline.
refuses() {
  run 1 job '1 2' "$member" --backend=ucx
  says_times 2 'error: cannot create group'
  says "$1"
  does_not_say 'timed out'
}

test_address_on_a_bridge() {
  lay_out 'ip link add name br0 up type bridge; ip link set wire master br0
    ip address add 10.55.0.$1/24 dev br0'
  on_each_ucx takes shm+ucx 'over TCP, from br0'
  on 1 ip link delete br0 && on 2 ip link delete br0
}

test_routed_address_on_loopback() {
  lay_out "$plain"'; ip address add 10.99.0.$1/32 dev lo
    ip route add 10.99.0.$2 via 10.55.0.$2 src 10.99.0.$1'
  MASTER_ADDR=10.99.0.1 on_each_ucx takes shm+ucx 'over TCP, from wire'
}

# UCX takes an interface's first address.
test_second_address_of_an_interface() {
  lay_out 'ip address add 10.$1.0.$1/24 dev wire;'"$plain"
  on_each_ucx takes shm+gloo 'auto passes over shm+ucx'
  on_each_ucx refuses 10.2.0.2
}

test_a_job_is_warned_once_and_tries_once() {
  lay_out 'ip address add 10.$1.0.$1/24 dev wire;'"$plain"
  PLAIT_DEBUG=0 run 0 job '1 2' "$member" --count=1 --split=aa
  says_times 1 'plait: auto takes shm+gloo, since'
  says_times 2 'part works with shm+gloo.'
  run 0 job '1 2' "$member" --count=1 --split=aa
  says_times 2 'an earlier group could not use it'
}

# Packets for the first addresses are sent, and nothing answers.
test_first_addresses_that_are_silent() {
  lay_out 'ip address add 10.$1.0.$1/24 dev wire;'"$plain"'
    ip route add 10.$2.0.0/24 dev wire; ip neighbor add 10.$2.0.$2 lladdr 02:00:00:00:00:01 dev wire'
  takes shm+gloo 'UCX gets no answer from rank'
}

# The ranks' numbers in their namespaces differ, so that none finds itself in a peer's place.
test_ranks_in_separate_pid_namespaces() {
  lay_out "$plain"
  local apart=(unshare --pid --fork --mount-proc bash -c
    'for ((i = 0; i < RANK * 20; ++i)); do /bin/true; done; "$@"; exit' -)
  talks() {
    run 0 job '1 1 2' "${apart[@]}" "$all_pairs" --backend="$1"
    says "done with $2"
  }
  on_each_ucx talks auto shm+ucx
  on_each_ucx talks ucx ucx
}

# When rank 0 closes, its sockets hold seconds of data, and rank 1 has credit to return.
test_last_sends_cross_a_slow_network() {
  lay_out "$plain"
  on 1 sh -c 'echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem'
  on 1 tc qdisc add dev wire root tbf rate 5mbit burst 100kb limit 8mb ||
    { echo 'SKIPPED: this kernel cannot limit a rate' && return; }
  run 0 job '1 2' "$member" --count=1 --burst=60
  on 1 sh -c 'echo 4096 16384 4194304 >/proc/sys/net/ipv4/tcp_wmem'
}

# Shows an active RDMA port in sysfs, and gives /dev a directory of that name.
with_port='mkdir -p class$$/infiniband/mlx5_0/ports/1 dev$$/$0 dev$$/shm
  cp -a /sys/class/net class$$; cd class$$/infiniband/mlx5_0
  mkdir -p device/infiniband_verbs/uverbs0; echo "4: ACTIVE" >ports/1/state; cd ../../..
  touch dev$$/$0/uverbs0
  for file in null urandom; do touch dev$$/$file; mount --bind /dev/$file dev$$/$file; done
  mount --bind class$$ /sys/class; mount --rbind dev$$ /dev; exec "$@"'

test_rdma_port_without_its_device_file() {
  lay_out "$plain"
  on_each_ucx takes shm+ucx 'over TCP' unshare --mount sh -ec "$with_port" other
  does_not_say RDMA
}

test_rdma_port_that_ucx_cannot_use() {
  lay_out "$plain"
  on_each_ucx takes shm+ucx 'turns to TCP, since RDMA' unshare --mount sh -ec "$with_port" infiniband
}

run_tests
