#!/usr/bin/env bash
# Newcomers find a job across hosts, whichever of its hosts are left.
source testing/hosts/harness.sh
source testing/hosts/lives.sh

grower=$PWD/testing/hosts/grower
program=("$grower")

test_a_job_leaves_loopback_only_for_a_newcomer_from_another_host() {
  start_job a '1 1'
  start near 1 --join
  becomes near 'rank 2 of 3 works with shm.'
  # Rank 0's store, and its admission server.
  output=$(on 1 ss -tlnH)
  says_times 2 10.77.0.1:
  start far 2 --join
  becomes far 'rank 3 of 4 works with shm+ucx.'
  end a0 a1 near far
}

test_a_replacement_that_knows_only_its_own_host_is_found() {
  start_job a '1 2 3' MASTER_ADDR=host1
  becomes a0 'rank 0 of 3' && becomes a1 'rank 1 of 3' && becomes a2 'rank 2 of 3'
  end a0
  start again 1 MASTER_ADDR=host1 RANK=0 WORLD_SIZE=3 --join
  becomes again 'rank 0 of 3 works'
  becomes a2 'rank 2 of 3 works'
  end again a1 a2
}

test_a_replacement_gives_the_port_back_to_a_member() {
  start again 2 RANK=0 WORLD_SIZE=2 --join --rendezvous=tcp://10.77.0.2:29500
  until on 2 ss -tlnH | grep -q :29500; do sleep 0.02; done
  start a1 2 RANK=1 WORLD_SIZE=2
  start a0 1 RANK=0 WORLD_SIZE=2
  becomes a0 'rank 0 of 2' && becomes a1 'rank 1 of 2'
  end a0
  becomes again 'rank 0 of 2 works'
  end again a1
}

test_an_early_newcomer_leaves_the_port_to_the_job() {
  start early 1 RANK=2 WORLD_SIZE=3 --join
  # Longer than rank 0's replacement would wait before it served the store.
  RANK=3 WORLD_SIZE=4 run 1 on 1 "$grower" --join --options=start_timeout_ms=1200
  start_job a '1 2'
  becomes early 'rank 2 of 3 works'
  end early a0 a1
}

test_a_job_on_shm_refuses_another_host_at_once() {
  start_job a '1 1' PLAIT_BACKEND=shm
  run 1 on 2 "$grower" --join
  says 'only processes of its own host'
  end a0 a1
}

test_any_surviving_host_leads_to_the_job() {
  start_job a '1 2 3' MASTER_ADDR=host1
  becomes a0 'rank 0 of 3' && becomes a1 'rank 1 of 3' && becomes a2 'rank 2 of 3'
  # As under Kubernetes, the name goes with its host.
  local saved=$(<"$HOSTS_DIRECTORY/hosts3")
  grep -v host1 <<<"$saved" >"$HOSTS_DIRECTORY/hosts3"
  end a0
  becomes a2 'rank 1 of 2'
  start new 2 --join --rendezvous=tcp://10.77.0.3:29500
  becomes new 'rank 0 of 3 works'
  end new a1 a2
  echo "$saved" >"$HOSTS_DIRECTORY/hosts3"
}

test_a_job_with_a_file_store_needs_an_interface_to_leave_its_host() {
  local file=--rendezvous=file://$PWD/store
  start_job a '1 1' MASTER_ADDR= "$file"
  becomes a0 'rank 0 of 2'
  MASTER_ADDR='' run 1 on 2 "$grower" --join "$file"
  says "another host's loopback" 'interface='
  end a0 a1
  rm store
  start_job a '1 1' MASTER_ADDR= "$file" --options=interface=eth1
  becomes a0 'rank 0 of 2' && becomes a1 'rank 1 of 2'
  end a0
  start again 1 MASTER_ADDR= RANK=0 WORLD_SIZE=2 --join "$file"
  becomes again 'rank 0 of 2 works with shm.'
  start far 2 MASTER_ADDR= --join "$file"
  becomes far 'rank 2 of 3 works with shm+'
  end again a1 far
}

test_a_job_across_hosts_merges_into_one_on_loopback() {
  start_job a '1 1'
  start_job b '2 3' MASTER_ADDR=10.77.0.2 MASTER_PORT=29600 --merge=tcp://10.77.0.1:29500
  becomes b1 'rank 3 of 4 works with shm+'
  end a0 a1 b0 b1
}

run_tests
