#!/usr/bin/env bash
# Workers that come and go, on several hosts.
source testing/hosts/harness.sh
visitor=$PWD/testing/rpc/visitor

# stay HOST ID RENDEZVOUS: starts a worker, and leaves its first line in $output and its process in
# the file pidID.
stay() {
  mkfifo "said$2"
  on "$1" sh -c 'echo $$ >"pid$1"; exec "$0" "$@" >"said$1"' "$visitor" "$2" "$3" stay 2>/dev/null &
  output=$(head -1 "said$2")
  rm "said$2"
}

test_the_job_outlives_its_first_host() {
  stay 1 0 tcp://host1:7000
  says 'w0 reached w0.'
  stay 2 1 tcp://host1:7000
  says 'w1 reached w0 w1.'
  kill -KILL "$(<pid0)"
  run 0 on 3 "$visitor" 2 tcp://host2:7000
  says 'w2 reached w1 w2.'
  # It knows only its own host, where nobody is left.
  stay 1 0 tcp://host1:7000
  says 'w0 reached w0 w1.'
  run 0 on 3 "$visitor" 2 tcp://host1:7000
  says 'w2 reached w0 w1 w2.'
  kill -KILL "$(<pid0)" "$(<pid1)"
}

run_tests
