#!/usr/bin/env bash
# What a peer costs, and what happens at each of the system's limits.
source testing/hosts/harness.sh
all_pairs=$PWD/testing/hosts/all_pairs
recent=$(<external/plait_ucx_1_22/prefix)
[[ -n $recent ]] || skip_for_lack 'UCX 1.22 needs micromamba, mamba or conda'

cost() { grep -oP " $1=\K\d+" <<<"$output"; }

# set_limit NAME VALUE: on hosts 1 and 2, a file under /proc/sys.
set_limit() {
  on 1 sh -c "echo $2 >/proc/sys/$1" && on 2 sh -c "echo $2 >/proc/sys/$1" || fail "cannot set $1"
}

# Each rank that failed either names the limit, or lost a peer that hit it.
names_limit() {
  says 'ended with limit' "$1"
  ! grep 'ended with' <<<"$output" | grep -vE 'ended with limit|left the group' ||
    fail "there is another error in:"$'\n'"$output"
}

# Rank 0 has 2 far peers, and then 10.
check_cost_of_a_peer() {
  local name
  local -A few
  run 0 job '1 1 2 2' "$all_pairs"
  for name in descriptors added threads segments ports; do few[$name]=$(cost $name); done
  run 0 job '1 1 2 2 2 2 2 3 3 3 3 3' "$all_pairs"
  says 'done with shm+ucx'
  for name in threads segments ports; do
    (($(cost $name) == few[$name])) || fail "$name grew from ${few[$name]} to $(cost $name)"
  done
  (($(cost added) - few[added] <= 2 * 8)) || fail "talking to 8 more peers took too many: $output"
  # Creating the group takes more too, for the control mesh, which grows as the logarithm.
  (($(cost descriptors) - few[descriptors] <= 2 * 8 + 16)) || fail "too many descriptors: $output"
}

test_a_far_peer_costs_two_descriptors_and_nothing_else() {
  check_cost_of_a_peer
  PLAIT_UCX_ROOT=$recent check_cost_of_a_peer
}

# Each host has 19 listeners and 72 connections to the other.
test_connections_share_ports() {
  set_limit net/ipv4/ip_local_port_range '40000 40047'
  run 0 job '1 1 1 1 1 1 2 2 2 2 2 2' "$all_pairs"
  set_limit net/ipv4/ip_local_port_range '41000 41047'
  PLAIT_UCX_ROOT=$recent run 0 job '1 1 1 1 1 1 2 2 2 2 2 2' "$all_pairs"
  set_limit net/ipv4/ip_local_port_range '32768 60999'
}

test_running_out_of_ports() {
  local ports failed=0
  for ports in 3 4 5 6 7 8; do
    set_limit net/ipv4/ip_local_port_range "$((42000 + 10 * ports)) $((42000 + 11 * ports - 1))"
    output=$(job '1 2' "$all_pairs" 2>&1) || { names_limit ip_local_port_range && ((++failed)); }
  done
  ((failed > 0 && failed < 6)) || fail "$failed of 6 jobs ran out"
  set_limit net/ipv4/ip_local_port_range '32768 60999'
}

test_running_out_of_segments() {
  set_limit kernel/shmmni 1
  run 0 job '1 1 1 2' "$all_pairs"
  # Near peers turn to the network, if the group has one.
  run 0 job '1 1 1 2' "$all_pairs" --backend=ucx
  run 1 job '1 1' "$all_pairs" --backend=ucx
  names_limit kernel.shmmni
  set_limit kernel/shmmni 4096
}

# Rank 0 first talks to some of its peers with no descriptor left: by connecting, and by accepting.
test_running_out_of_descriptors() {
  local root way
  for root in '' "$recent"; do
    for way in --noany_source --any_source; do
      PLAIT_UCX_ROOT=$root run 1 job '1 1 1 2 2 2' prlimit --nofile=256 "$all_pairs" \
        --exhaust=descriptors $way
      names_limit '`ulimit -n` from 256'
    done
  done
}

test_running_out_of_mappings() {
  (($(</proc/sys/vm/max_map_count) <= 1 << 20)) || { echo 'SKIPPED: no limit on mappings' && return; }
  run 1 job '1 1' "$all_pairs" --backend=ucx --exhaust=mappings
  names_limit vm.max_map_count
}

run_tests
