#!/usr/bin/env bash
# Every effect is really injected, and the driver counts only what the suite really catches.
source testing/harness/shell.sh
root=$PWD
mutants=$root/testing/mutants/mutants
wrapper=$root/testing/mutants/libplait_mutant.so
export TMPDIR=$TEST_TMPDIR

# Of these two mutants, a test of broadcast catches the first, and cannot trigger the second.
caught="the last element of the output is wrong, when the group's size is 2"
missed='integers are reduced with the wrong signedness, when the reduction is average, the size is at least 2097152 bytes and the call is in place'
power() {
  local directory=$PWD
  (cd "$root" && BUILD_WORKING_DIRECTORY=$directory testing/mutants/power --seed=262 --levels=quick "$@")
}
broadcast=(-- --filter=COL-2 --ranks=2)

# The program also checks that the wrapper with no fault is the same as shm.
test_a_witness_shows_each_effect() {
  local name
  "$mutants" list 1 4000 >all
  # Those with no number above 4 in their words need few ranks, calls and bytes.
  grep -vE 'when.*([5-9]|[0-9]{2})' all | awk '!seen[$3]++ { print $1 }' >chosen
  (($(wc -l <chosen) == $(cut -d ' ' -f 3 all | sort -u | wc -l))) || fail 'an effect is left out'
  for name in $(<chosen); do run 0 "$mutants" witness "$wrapper" "$name"; done
}

test_an_unknown_mutant_is_refused() {
  run 2 env MUTANT=none "$conform" "$wrapper" --filter=COL-2 --ranks=2
  says "a name that is no mutant's"
}

test_the_driver() {
  command -v python3 >/dev/null || skip_for_lack 'it needs python3'
  run 0 "$mutants" list 262 2
  says "$caught" "$missed"

  printf '%s\n' before '<!-- power -->' old '<!-- end -->' after >page.md
  run 1 power --mutants=2 --state=state.json --publish=page.md "${broadcast[@]}"
  says 'last_element was caught by' "$missed (fires in 0 tests)" 'catches under 90%'
  output=$(<page.md)
  says $'before\n<!-- power -->\nOf 2 mutants from seed 262' '| `quick` | 1 | 50.0% | 90% |' \
    "${missed#i}."$'\n' $'<!-- end -->\nafter'

  run 1 power --mutants=2 --state=state.json --resume "${broadcast[@]}"
  says '50.0%'
  does_not_say observing
  run 1 power --mutants=2 --state=state.json --survivors "${broadcast[@]}"
  says 'observing 1 triggers' '50.0%'
  run 2 power --mutants=2 --state=state.json --resume --publish=page.md "${broadcast[@]}"
  says 'mixes two'
  run 2 power --mutants=3 --state=state.json --resume "${broadcast[@]}"
  says 'another seed, count or flags'

  run 0 power --mutants=1 "${broadcast[@]}"
  says '100.0%'
  run 2 power --mutants=1 --suite=/bin/false
  says 'the wrapper fails with no fault'

  # A suite that fails before the fault has fired has caught nothing.
  printf '#!/bin/sh\n[ -z "$MUTANT" ] && exec "%s" "$@"\n' "$conform" >flaky
  chmod +x flaky
  run 1 power --mutants=1 --suite=flaky "${broadcast[@]}"
  says 'last_element survived'
}

run_tests
