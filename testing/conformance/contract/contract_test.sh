#!/usr/bin/env bash
# plugin.h and the suite say the same, and each breach of the plugin's table is caught.
source testing/harness/shell.sh
careless=$PWD/testing/plugins/libplait_careless.so
tcp=$PWD/testing/plugins/tcp.c
guide=$PWD/docs/plugins.md
header=$tree/include/plait/plugin.h
requirements=$tree/libexec/plait/requirements.tsv

# The requirements that a text names, with "COL-2 to COL-4" as three.
named_in() {
  cat "$@" | tr -s '\n* ' ' ' | grep -oE '\b[A-Z][A-Z0-9]{2}-[0-9]+( to [A-Z0-9]{3}-[0-9]+)?' | grep -v '^SHA-' |
    while IFS='- ' read -r family first _ _ last; do seq -f "$family-%g" "$first" "${last:-$first}"; done | sort -u
}

test_the_header_names_every_requirement_and_no_other() {
  run 0 diff <(named_in "$header") <(cut -f1 "$requirements" | sort)
  run 0 diff <(named_in "$header" "$guide") <(cut -f1 "$requirements" | sort)
}

test_each_rule_in_the_header_names_a_requirement() {
  # One paragraph of a comment on each line. The two exceptions are promises of the core's.
  output=$(sed -E 's|^ *\*$|*/ /*|' "$header" | tr '\n' ' ' | sed 's|\*/|\n|g' | sed -nE 's|.*/\*||p' |
    grep -iE '\b(must|never|nothing may|may not|only if)\b' | grep -vE '[A-Z0-9]{3}-[0-9]|has at most one collective|offset is never used')
  [[ -z $output ]] || fail "these rules name no requirement:"$'\n'"$output"
}

test_each_requirement_can_head_a_failure() {
  run 1 grep -E $'\t(So|Likewise|They|It)\\b' "$requirements"
}

# FAULT | REQUIREMENT | FURTHER FLAG | what the terminal must say
breaches='
any_extension          | PLG-2  | | extension returned a table for the unknown name
supports_by_alignment  | PLG-3  | | supports refuses alltoall of 1 byte here, but not on rank 0
hides_check            | PLG-4  | | but open returned PLAIT_ERROR_UNAVAILABLE
completes_twice        | PLG-5  | | which had already been completed
completes_in_arm       | PLG-5  | | within arm, and not within post
progress_says_nothing  | PLG-5  | | progress completed a task, but returned 0
overruns_scratch       | PLG-6  | | wrote outside the 128 bytes of scratch space
clears_scratch_late    | PLG-6  | | after completing it
writes_late            | PLG-6  | | was written after the task was completed
truncation_is_an_error | PLG-7  | | ended with PLAIT_ERROR_TRUNCATED
short_channels         | PLG-8  | | differ only in channel or tag
never_wakes            | PLG-10 | | the descriptor from arm never became readable
lazy_sends             | PLG-11 | --timeout=4 | was never completed
close_waits            | PLG-12 | --timeout=4 | close did not return on rank 0
one_status             | PLG-13 | | with PLAIT_ERROR_ABORTED, but ended with PLAIT_ERROR_SYSTEM
cancel_aborts          | PLG-14 | | after a cancel of an unmatched receive
fail_peer_aborts       | PLG-15 | | after fail_peer
one_status             | PLG-17 | | with PLAIT_ERROR_PEER_LOST, but ended with PLAIT_ERROR_SYSTEM
'

test_each_breach_is_caught() {
  local row
  while IFS='|' read -ra row; do
    echo "${row[0]} (at $SECONDS s)"
    FAULT=${row[0]} run 1 "$conform" "$careless" --filter="${row[1]}" --ranks=1,2,3 --fail-fast ${row[2]}
    says "--- ${row[1]} " "${row[3]}"
  done < <(sed -E '/^$/d; s/ *\| */|/g' <<<"$breaches")
}

test_without_a_breach_the_same_tests_pass() {
  run 0 "$conform" "$careless" --filter='PLG-*' --ranks=1,2,3
  says 'the plugin has no supports function'
}

test_a_tcp_backend_that_only_drains_before_closing_is_caught() {
  sed '/\.unsent =/d; /\.unacknowledged =/d' "$tcp" >lossy.c
  echo 'int __wrap_setsockopt(void) { return 0; }' >>lossy.c # The kit's options would hide most losses.
  run 0 gcc -shared -fPIC -I"$tree/include" lossy.c "$tree/share/plait/kit/kit.c" -Wl,--wrap=setsockopt -o libplait_tcp.so
  run 1 "$conform" ./libplait_tcp.so --filter=PLG-12 --ranks=2 --level=smoke
  says '--- PLG-12 '
}

test_exporting_more_and_linking_plait_are_caught() {
  cat >leaky.c <<END
#include <dlfcn.h>
#include "plait/plugin.h"
const char* helper(void) { return plait_version(); }
const plait_plugin* plait_plugin_entry(const plait_host* host) {
  return ((plait_plugin_entry_function)dlsym(dlopen("$careless", RTLD_NOW), "plait_plugin_entry"))(host);
}
END
  run 0 gcc -shared -fPIC -I"$tree/include" leaky.c -L"$tree/lib" -lplait -o libplait_leaky.so
  run 1 "$conform" ./libplait_leaky.so --filter=PLG-1
  says 'such as helper.' 'imports plait_version' 'links libplait.so'
}

run_tests
