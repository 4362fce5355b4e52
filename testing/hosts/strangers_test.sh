#!/usr/bin/env bash
# Who can join a job that was started with no secret.
source testing/hosts/harness.sh
unset PLAIT_JOB_SECRET
rank=("$member" --count=1)

# Each host has a home of its own.
apart() {
  mkdir -p host{1,2,3}
  job "$1" sh -c 'HOME=$PWD/$(hostname) exec "$@"' - "${@:2}"
}

# lead VARIABLE=VALUE... COMMAND...: starts rank 0 of 2 on host 1, and waits until it listens.
lead() {
  RANK=0 WORLD_SIZE=2 on 1 env "$@" >leader.log 2>&1 &
  leader=$!
  until (($(on 1 ss -xlH | grep -c @plait/) >= 2)); do sleep 0.02; done
}
leader_succeeds() { wait $leader || fail "rank 0 failed: $(<leader.log)"; }

listens_on_loopback_only() {
  run 0 on 1 ss -tlnH
  [[ -n $output ]] && ! grep -qv ' 127\.0\.0\.1:' <<<"$output" || fail "it listens at:"$'\n'"$output"
}

test_one_host_needs_no_file_and_stays_on_loopback() {
  local address
  export HOME=$PWD/absent
  for address in MASTER_ADDR=localhost MASTER_ADDR=127.0.0.1 'MASTER_ADDR=10.77.0.1 LOCAL_WORLD_SIZE=2' \
    'MASTER_ADDR=host1 LOCAL_WORLD_SIZE=2' 'MASTER_ADDR=localhost PLAIT_OPTIONS=interface=eth0'; do
    lead $address "${rank[@]}"
    listens_on_loopback_only
    RANK=1 WORLD_SIZE=2 run 0 on 1 env $address "${rank[@]}"
    leader_succeeds
  done
  # Nothing says that this job has one host, so its store is where MASTER_ADDR says, until it has met.
  mkfifo ready
  (timeout 60 cat ready >/dev/null && on 1 ss -tlnH >listeners && kill -KILL "$(<pid1)") &
  run 137 job '1 1' sh -c 'echo $$ >pid$RANK; exec "$@"' - "${rank[@]}" --backend=ucx --ready=ready
  wait
  [[ -s listeners ]] && ! grep -v ' 127\.0\.0\.1:' listeners || fail 'it listens beyond loopback'
  [[ ! -e $HOME ]] || fail 'a file was made'
}

test_another_user_of_the_host_cannot_join() {
  # It may read this test's programs, wherever they lie.
  local other=(setpriv --reuid=54321 --inh-caps=+dac_read_search --ambient-caps=+dac_read_search) options
  "${other[@]}" true 2>/dev/null || { echo 'SKIPPED: being another user needs root' && return; }
  export HOME=$PWD
  for options in PLAIT_OPTIONS= 'PLAIT_OPTIONS=auth=off LOCAL_WORLD_SIZE=2'; do
    lead MASTER_ADDR=127.0.0.1 $options "${rank[@]}"
    RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 run 1 on 1 env $options LOCAL_WORLD_SIZE= "${other[@]}" "${rank[@]}"
    says "another user's"
    RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 run 0 on 1 env $options "${rank[@]}"
    leader_succeeds
  done
}

# The file stands for a store that anyone can write, as PyTorch's is.
test_a_stranger_at_the_store_cannot_draw_a_job_off_loopback() {
  local store=--rendezvous=file://$PWD/store
  mkdir own other
  lead HOME="$PWD/own" "${rank[@]}" "$store"
  RANK=1 WORLD_SIZE=2 HOME=$PWD/other run 1 on 2 "${rank[@]}" "$store"
  says 'no secret in common'
  listens_on_loopback_only
  RANK=1 WORLD_SIZE=2 HOME=$PWD/own run 0 on 1 "${rank[@]}" "$store"
  leader_succeeds
}

test_a_shared_home_needs_no_set_up() {
  HOME=$PWD run 0 job '1 2 3 1' "${rank[@]}"
  says_times 4 'of 4 works'
  [[ $(stat -c %a .plait/secret) == 600 ]] || fail 'others can read the key file'
}

test_ranks_with_no_common_secret_fail_and_say_what_mends_it() {
  # The two jobs run side by side, since each waits out rank 0's timeout.
  apart '1 1 2' "${rank[@]}" --rendezvous="file://$PWD/store" >file.log 2>&1 &
  run 1 apart '1 1 2' "${rank[@]}"
  wait
  output+=$(<file.log)
  says_times 6 'set PLAIT_JOB_SECRET to the same'
  does_not_say 'timed out'

  cp -p host1/.plait/secret host2/.plait/
  run 0 apart '1 1 2' "${rank[@]}"
  PLAIT_JOB_SECRET=given run 0 apart '1 3' "${rank[@]}"
  run 0 apart '1 3' "${rank[@]}" --options=auth=off
  PLAIT_OPTIONS=auth=off run 0 apart '1 3' "$conform" auto --filter=World
}

run_tests
