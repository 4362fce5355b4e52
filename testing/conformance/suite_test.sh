#!/usr/bin/env bash
# The suite itself: that it fails what it should, says why, and matches its documentation.
source testing/harness/shell.sh
faulty=$PWD/testing/plugins/libplait_faulty.so

# GRP-1 meets the fault, and P2P-9, which comes after it, does not.
expect_caught() {
  FAULT=$1 run 1 "$conform" "$faulty" --filter=grp-1,SendToSelf --ranks=2 --timeout=5
  says $'GRP-1 World with 2 ranks ---\nBroken rule: The world has the right rank and size' "${@:2}" \
    '--filter=World --ranks=2' ': Does not conform' '1 passed, 1 failed, 0 skipped'
  # Rank 0 only loses its peer, or waits for it.
  [[ $output != *$'\nrank 0 '*$'\nrank 1 '* ]] || fail "the cause does not come first:"$'\n'"$output"
  for text in .cc: 'Value of' Actual Expected 'status '; do does_not_say "$text"; done
}

test_a_wrong_byte_is_pointed_at() { expect_caught corrupt 'rank 1 failed' 'element 41 of 100'; }
test_an_overrun_is_caught() { expect_caught overrun 'written past its end'; }
test_a_crash_fails_one_test() { expect_caught crash 'rank 1 was killed by SIGABRT' '(its last operation: recv of 100 byte, peer 0)'; }
test_a_hang_fails_one_test() { expect_caught hang 'rank 1 hung for 5 s'; }
test_an_early_exit_is_no_pass() { expect_caught exit 'rank 1 exited before the end'; }

test_a_fault_on_a_guard_page_is_explained() {
  FAULT=overreads run 1 "$conform" "$faulty" --filter=BuffersEndAtInaccessiblePages --ranks=2
  says 'Broken rule: Not a byte outside' SIGSEGV 'an inaccessible page after' 'read or wrote outside a buffer'
}

test_equal_failures_are_shown_once() {
  FAULT=dies_in_open run 1 "$conform" "$faulty" --filter=World --ranks=3,4 --report=r.json,r.html
  says $'World with 3, 4 ranks ---\n' $'With 3 ranks:\nrank 1 was killed by SIGKILL' 'each rank R of 0, 2 failed' 'on rank R'
  (($(grep -c 'was killed' <<<"$output") == 1 && $(grep -c 'was killed' r.html) == 1)) || fail "$output"
  run 0 jq -r '.tests[1] | .rule, .message' r.json
  says 'The world has' 'each rank R of 0, 2, 3 failed'
}

test_reports_have_libraries_and_variables_and_no_secret() {
  CARD_API_TOKEN=tok-4711 CARD_SERVER=https://ann:url-4711@card.invalid/x CARD_LANES=4 CARD_UNREAD=1 \
    UCX_TLS='<tcp>' NCCL_ACCESS_KEY=key-4711 FAULT=gossips run 1 "$conform" "$faulty" --filter=World \
    --ranks=2 --options='password=two 4711' --thresholds=12K --report=r.json,r.xml,r.html
  says 'using 4' 'using https://(hidden)@card.invalid/x' 'logging in with (hidden)' "--options='password=(hidden)'"
  # The first is the job's secret, which the suite has made.
  says $'    using (hidden)\n    using https'
  does_not_say 4711
  for file in r.json r.xml r.html; do
    run 0 cat $file
    says libresolv libplait_faulty.so CARD_LANES UCX_TLS NCCL_ACCESS_KEY 12288 any_source P2P-8
    for text in {tok-,url-,key-,'two '}4711 ann: PLAIT_JOB_SECRET CARD_UNREAD; do does_not_say "$text"; done
    [[ $file == r.json ]] || does_not_say '<tcp>'
  done
  run 0 jq -r '.hosts[0].libraries[] | select(.path | test("libresolv")) | .path, .build_id + .sha256' r.json
  { readelf -n "${output%$'\n'*}" && sha256sum "${output%$'\n'*}"; } | grep -w "${output#*$'\n'}" || fail "$output"
  run 0 jq -c '.hosts[0].variables.CARD_LANES, (.undeclared[] | [.name, .supplied_by_core, .skips])' r.json
  says '"4"' '["any_source",false,["DTH-7","P2P-8"]]' '["nan_wins",true,[]]'
}

test_a_stopped_rank_is_continued_once() {
  FAULT=lingers run 0 "$conform" "$faulty" --filter=StoppedRankIsNamed --ranks=2
  says '1 passed, 0 failed'
}

test_a_crash_on_loading_does_not_conform() {
  FAULT=crashes_on_load run 1 "$conform" "$faulty"
  says SIGABRT '0 passed'
}

test_what_cannot_be_tested_is_never_a_pass() {
  FAULT=no_hardware run 2 "$conform" "$faulty"
  says 'no card is fitted'
  FAULT=other_abi run 2 "$conform" "$faulty"
  says 'ABI 7.'
  FAULT=none run 2 "$conform" "$faulty" --filter=AnySource
  says 'does not declare any_source' 'every chosen test was skipped'
  run 2 "$conform" shm --filter=COL-1,Typo
  says '"typo", which matches no test'
  run 2 "$conform" shm --filter=EDG-4
  says 'no test fits the quick level'
  for flag in --ranks=0 --ranks=two --level=deep --report=report.txt --report=absent/r.json --options=x=1; do
    run 2 "$conform" shm "$flag"
  done
}

test_a_filter_can_leave_tests_out() {
  run 0 "$conform" shm --filter='-SubgroupOf*,GRP-2' --ranks=2
  says SubgroupInReverse '2 passed'
  does_not_say SubgroupOfAll
}

test_googletest_variables_cannot_empty_a_test() {
  GTEST_FILTER=-'*' FAULT=corrupt run 1 "$conform" "$faulty" --filter=World --ranks=2
  says 'element 41'
}

test_reports_keep_a_plugins_text_as_text() {
  FAULT=corrupt run 1 "$conform" "$faulty" --filter=World,AnySource --ranks=1,2 --report=r.json,r,1.xml,r.html
  for file in r.json r,1.xml r.html; do
    run 0 iconv -f UTF-8 -t UTF-8 $file
    says 'element 41' 'does not declare any_source' quick "$(sha256sum <"$faulty" | cut -c -64)" "$(uname -r)" P2P-11
    does_not_say $'\x1b'
    [[ $file == r.json ]] || does_not_say '<script>'
  done
  run 0 xmllint --xpath 'count(//testcase) = //@tests and count(//skipped) = //@skipped' r,1.xml
  says true
  run 0 jq -c '[.version, .verdict, .passed, .failed, .skipped, .backend_abi, .native, .core_built[0]]' r.json
  says '[1,"failed",1,1,1,"1.6",["send","recv"],"barrier"]'
  run 0 jq -r '.requirements[] | "\(.id) \(.outcome): \(.text)"' r.json
  says 'GRP-1 failed: The world has' 'P2P-8 skipped' 'COL-1 not_chosen' 'within the error bound.'
}

test_a_partial_run_says_so_in_every_format() {
  run 0 "$conform" shm --filter=World --ranks=1,2 --report=r.json,r.xml,r.html
  says ': PARTIAL RUN: nothing failed, but this does not show conformance' 'Not a full run: the quick level'
  does_not_say onforms
  run 0 jq -c '[.verdict, .full, .omissions]' r.json
  says '["partial",false,' 'quick level' 'match World' 'no groups of 3, 4, 5, 6, 7, 8 ranks'
  run 0 xmllint --xpath 'string(//testsuite/@name)' r.xml
  says 'PARTIAL run'
  run 0 cat r.html
  says 'PARTIAL RUN' 'no groups of 3, 4, 5, 6, 7, 8 ranks'
  does_not_say Conforms
}

test_every_requirement_has_a_test_and_every_test_a_requirement() {
  run 0 diff <("$conform" --list | cut -d' ' -f1 | sort -u) \
    <(cut -f1 "$tree/libexec/plait/requirements.tsv" | sort)
}

test_a_filtered_test_that_needs_the_full_level_is_named() {
  run 0 "$conform" shm --filter=World,EDG-4 --ranks=1
  says 'need --level=full: EDG-4 MoreThanTwoBillionElements'
  run 0 "$conform" shm --filter=World --ranks=1
  does_not_say 'need --level=full'
}

run_tests
