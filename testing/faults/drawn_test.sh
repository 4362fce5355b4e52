#!/usr/bin/env bash
# Drawn calls find bugs that need a corner of the space, and shrink them to their cause.
source testing/harness/shell.sh
buggy=$PWD/testing/faults/libplait_buggy.so

# conform CODE FAULT FLAGS...
conform() { FAULT=$2 run "$1" "$conform" "$buggy" --ranks=2 --fail-fast "${@:3}"; }

# expect_shrunk FAULT REQUIREMENT CALL FLAGS...: also runs the command that the failure gives.
expect_shrunk() {
  conform 1 "$1" --filter=Combinations --report=r.json "${@:4}"
  says "--- $2 " "The smallest call that fails: $3"
  local again=${output#*To run it again: plait conform }
  run 0 jq -r '.requirements[] | select(.outcome == "failed") | .id' r.json
  [[ $output == "$2" ]] || fail "the report has $output as failed, not $2"
  FAULT=$1 run 1 "$conform" ${again%%$'\n'*}
  says "--- $2 OneCase"
}

test_a_fault_of_one_type_reduction_and_size() {
  expect_shrunk signed_when_large NUM-2 ''
  says 'of 65536 uint8, max'
}

test_a_fault_that_needs_no_age_is_not_put_down_to_age() {
  conform 1 read_past_the_end --filter=ManyCollectives
  says '--- EDG-5 ManyCollectives' 'The smallest call that fails'
}

test_flushed_subnormals() {
  expect_shrunk flushed_subnormals NUM-11 'allreduce of '
  says 'float32, sum, with subnormal values'
}

test_a_backend_may_flush_if_it_does_not_declare_subnormals() {
  conform 0 flushes_and_says_so --filter='NUM-*,COL-3' --report=r.html
  says 'skipped: the backend does not declare subnormals'
  run 0 cat r.html
  says 'does not declare subnormals'
}

test_a_lost_sign_of_zero() {
  conform 1 lost_negative_zero --filter=NUM-12
  says 'is 0 (0x0) but should be -0 (0x80000000)'
}

test_a_read_past_the_end() {
  expect_shrunk read_past_the_end EDG-5 'allreduce of 1 float32, sum, an inaccessible page after' --level=smoke
}

test_an_input_that_is_written_and_restored() {
  expect_shrunk borrowed_input EDG-6 'allreduce of 1 float32' --level=smoke
  says 'probably wrote to the input'
}

test_a_buffer_that_is_used_after_its_call() {
  conform 1 late_write --filter=COL-3 --level=smoke
  says SIGSEGV
}

test_thresholds_are_swept() {
  local flag
  conform 0 gap_at_12000_bytes --filter=COL-3 --level=smoke
  for flag in '--thresholds= 1M, 12000' --thresholds=6000 --options=inline_bytes=12000; do
    conform 1 gap_at_12000_bytes --filter=COL-3 --level=smoke "$flag"
    says '--- COL-3 ' 'allreduce of 3000 float32, sum, on 1 rank'
  done
}

test_a_soak_finds_what_takes_time() {
  conform 1 overheating --level=soak --minutes=4
  says 'the link is too hot' 'That call passes alone' '--level=soak --minutes=4'
}

test_a_soak_ends_and_may_outlast_the_timeout() {
  run 0 "$conform" shm --level=soak --minutes=0.1 --ranks=3 --timeout=5 --report=r.json
  run 0 jq -c '[.verdict, .minutes, .tests[0].seconds >= 6]' r.json
  says '["partial",0.1,true]'
}

test_bad_flags_are_named() {
  local flag
  for flag in --thresholds=big --thresholds=0 --minutes=3 --case= --case=allreduce,count=x --case=broadcast,root=9; do
    run 2 "$conform" shm "$flag"
    says "${flag%%=*}"
  done
  run 2 "$conform" shm --level=soak --minutes=0
}

run_tests
