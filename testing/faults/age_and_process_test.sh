#!/usr/bin/env bash
# Each bug of age, or of the process, fails the requirement that it should, and is told in words.
source testing/harness/shell.sh
buggy=$PWD/testing/faults/libplait_buggy.so

# expect_caught LEVEL, with rows of: FAULT | REQUIREMENT.TEST | what the report must say, parted by bars
expect_caught() {
  local row
  while IFS='|' read -ra row; do
    echo "${row[0]} (at $SECONDS s)"
    FAULT=${row[0]} run 1 "$conform" "$buggy" --filter="${row[1]}" --ranks=2 --level="$1"
    says "${row[1]%%.*}" "${row[@]:2}"
  done < <(sed -E 's/ *\| */|/g')
}

test_bugs_of_age_are_caught() {
  expect_caught quick <<'END'
broadcast_counter_of_16_bits | AGE-1.ManyOfEach*        | after call 65535 (broadcast of | but should be
message_counter_of_16_bits   | AGE-2.ManyTags           | after message 6 | but should be
truncation_leaks_credit      | AGE-2.ManyTruncated*     | message 1023 of 40 bytes | no receive buffer is left
offset_of_32_bits            | AGE-3.ManyLargeMessages  | once 429
tags_are_never_forgotten     | AGE-4                    | its bytes from malloc grew from
table_of_4096_tasks          | AGE-5.ManyPendingRec*    | the table of tasks is full | were posted one by one
group_number_of_8_bits       | AGE-7.ManyGroupsInTurn   | came after 255 others
stale_registration           | AGE-8.AddressesAre*      | put other pages, by munmap and mmap
close_drops_buffered_sends   | AGE-9.Destroy*           | had completed when rank 0 left
END
}

test_changes_to_the_process_are_caught() {
  expect_caught smoke <<'END'
sigpipe_left_blocked            | GRP-10 | during the creation of the first group | blocked signals changed from "none" to "SIGPIPE"
handler_loses_its_flags         | GRP-10 | the handler of SIGBUS changed
cancelled_alarm                 | GRP-10 | during the destruction of a subgroup, on a second thread | the alarm (ITIMER_REAL) changed
default_rounding_on_load        | PRC-1  | during the loading of the plugin | rounding changed from "toward zero" to "to nearest"
rounding_on_the_progress_thread | PRC-1  | as a callback saw it | to "up"
timer_slack                     | PRC-2  | timer slack changed from | to "1 ns"
renamed_thread                  | PRC-2  | name changed from "conformance" to "worker"
reaped_child                    | PRC-2  | the ended child that wait() would return
lowered_limit                   | PRC-2  | RLIMIT_MEMLOCK changed
set_variable                    | PRC-3  | the environment variable BUGGY_FORK_SAFE changed from none
seeded_rand                     | PRC-3  | the state of rand() and random() changed
cleared_umask                   | PRC-3  | the umask changed from "0023" to "0000"
reset_locale                    | PRC-3  | the C locale changed
closed_descriptor_zero          | PRC-4  | standard input changed | to "closed"
closed_twice                    | PRC-4  | the application's descriptor
banner                          | PRC-4  | standard output changed | buggy 1.0
inheritable_socket              | PRC-6  | was opened on socket: | without close-on-exec
file_left                       | PRC-7  | /buggy- | still exists
leaked_thread                   | GRP-9.Store*   | its threads grew from
leaked_mapping                  | GRP-9.Store*   | its mapped bytes grew from
leak_on_abort                   | GRP-9.Aborted* | its open descriptors grew from
END
  expect_caught quick <<<'rounding_after_large_bfloat16 | PRC-5 | during reduce of | bfloat16 | to "up"'
}

test_without_a_fault_the_same_tests_pass() {
  run 0 "$conform" "$buggy" --filter='AGE-*,GRP-9,GRP-10,PRC-*' --ranks=2 --level=smoke
}

run_tests
