#!/usr/bin/env bash
# Each bug fails the requirement that it should, and the report points at an element or a call.
source testing/harness/shell.sh
buggy=$PWD/testing/faults/libplait_buggy.so
heedless=$PWD/testing/devices/libplait_heedless.so

# FAULT | REQUIREMENT.TEST | RANKS | FURTHER FLAGS | what the report must say, parted by bars
faults='
dropped_tail             | COL-3.Allreduce          | 2 | | The smallest call that fails: allreduce of 9 float32 | element 8 of 9
wrong_on_odd_sizes       | COL-3.Allreduce          | 3 | | allreduce of 1 float32 | element 0 of 1
average_by_wrong_number  | NUM-2.Every*             | 3 | | float32, average | element 0 of 67
ignored_scale            | NUM-6.Scale*             | 2 | | float32, sum, scale -0.375 | element 0 of 67
bits_differ_by_rank      | NUM-7.SameBits*          | 3 | | allreduce of 67 float32, sum, the result differs from that of rank 0
bits_follow_alignment    | NUM-8.BitsRepeat         | 3 | | has other bits | unaligned
or_as_sum                | NUM-2.Every*             | 2 | | int32, bit_or | of 67 is
unsigned_as_signed       | NUM-2.Every*             | 2 | | uint32, max | of 67 is
bool_as_number           | NUM-3.BoolIsLogical      | 2 | | allreduce of 1 bool, sum, the result is 6 but should be 1
average_rounds_down      | NUM-4.Integers*          | 2 | | where the sum is -3 | average, the result is -2 but should be -1
dropped_nan              | NUM-5.NanWins*           | 2 | | float32, max | but should be nan
truncated_bfloat16       | NUM-9.Sixteen*           | 2 | | in a sum of bfloat16 | gives 1 (0x3f80) but should round to 1.008
float16_sum_overflows    | NUM-10.Float16*          | 2 | | found inf, expected 40000
count_of_32_bits         | EDG-4.MoreThan*          | 2 | --level=full | allreduce of 2147495993 uint8 | element 12345 of
write_past_the_end       | COL-5.Allgather          | 2 | | allgather of 1 float32 | written past its end
clobbered_input          | COL-4.Reduce             | 2 | | EDG-6 failed | reduce of 1 float32 | in the input: element
ignored_root             | COL-2.Broadcast          | 2 | | COL-10 failed | broadcast of 1 float32, root 1 | element 0 of 1
ignored_offsets          | COL-12.BlocksAtOffsets   | 2 | | allgatherv of 5 float32 | element 0
wrong_in_place           | COL-11.InPlace           | 2 | | allreduce of 5 float32, sum, in place | element 0 of 5
assumed_alignment        | EDG-2.UnalignedBuffers   | 2 | | allreduce of 19 int64 | element 0 of 19
barrier_does_not_wait    | COL-1.Barrier*           | 2 | | the barrier ended before rank 0 called it
global_for_group_rank    | GRP-2.SubgroupInReverse  | 2 | | allgather of 100 float32 | element 0 of 200
own_block_left_out       | COL-9.Alltoall           | 2 | | alltoall of 1 float32 | element 0 of 1 is 0
state_shared_by_groups   | GRP-6.GroupsAreIndep*    | 2 | | allreduce of 5 float32 | element 0 of 5
self_checking_is_absent  | DIS-4.Different*         | 2 | | float32, sum against allreduce of 100 float32, max
crash                    | COL-6.Gather             | 2 | | was killed by SIGSEGV in plait_group_run (its last operation: gather of 1 float32)
hang                     | COL-7.Scatter            | 2 | --timeout=4 --shrink=false | hung for 4 s in plait_ | (its last operation: scatter of
ignored_tags             | P2P-3.TagsMatch          | 2 | | with tag 4294967295 | element 0 of 16
tags_of_16_bits          | P2P-3.TagsMatch          | 2 | | with tag 2147483648 | element 0 of 16
reordered_messages       | P2P-2.FirstInFirstOut    | 2 | | recv | from rank
completion_too_early     | REQ-3.BuffersAreFree*    | 2 | | of 2097152 is
length_of_the_buffer     | P2P-6.Shorter*           | 2 | | reports the wrong length: found 1000, expected 0
silent_truncation        | P2P-7.Longer*            | 2 | | should have failed with PLAIT_ERROR_TRUNCATED, but succeeded
any_source_is_absent     | P2P-8.AnySource          | 2 | | from any rank | peer -1 is out of range
blocking_post            | REQ-1.PostNeverBlocks    | 2 | --timeout=4 | rank 0 hung for 4 s in plait_group_post_batch
ignored_abort            | GRP-7.DestroyEnds*       | 2 | --timeout=4 | rank 0 hung for 4 s in plait_group_destroy
peer_isolation_is_absent | DTH-6.SurvivorsTransf*   | 3 | | send (1048576 byte, to rank | failed: rank 2 died
own_timeout              | SIL-6.BackendHasNo*      | 2 | --level=full | allreduce #4 | the backend failed on rank 0
leak                     | GRP-9.StoreIsReused*     | 2 | | its open descriptors grew from
groups_numbered_locally  | GRW-1.OneNewcomer        | 2 | | admitted nobody | no such context
stolen_signal            | GRP-10.Signal*           | 1 | | during the loading of the plugin | the handler of SIGBUS changed
'

rows() { sed -E '/^$/d; s/ *\| */|/g' <<<"$faults"; }

test_each_fault_is_caught() {
  local row text
  while IFS='|' read -ra row; do
    echo "${row[0]} (at $SECONDS s)"
    FAULT=${row[0]} run 1 "$conform" "$buggy" --filter="${row[1]}" --ranks="${row[2]}" ${row[3]} --report=r.json
    run 0 jq -r '.tests[] | select(.outcome == "failed") | "\(.requirement) failed: \(.message)"' r.json
    # A shrunk failure may be filed under another requirement, which the row then names.
    [[ ${row[4]} == *' failed' ]] || says "${row[1]%%.*} failed: "
    says "${row[@]:4}"
    for text in .cc: 'Value of' 'Which is' Expected; do does_not_say "$text"; done
  done < <(rows)
}

test_an_ignored_stream_is_caught() {
  run 1 "$conform" "$heedless" --filter=FollowsEarlierWork --ranks=2
  says 'DEV-2 FollowsEarlierWork with 2 ranks' 'but should be' simulated
}

test_without_a_fault_the_same_tests_pass() {
  run 0 "$conform" "$buggy" --filter="$(rows | cut -d'|' -f2 | paste -sd,)" --ranks=2,3
  FAULT=wrong_on_odd_sizes run 0 "$conform" "$buggy" --filter=COL-3 --ranks=2,4
}

run_tests
