#!/usr/bin/env bash
# Every backend name that the docs give passes a part of the suite, by that name and from the
# installed tree. Each plugin's own test runs the rest.
source testing/harness/shell.sh
documented=$(grep -ohE 'shm\+[a-z]+' README.md docs/*.md | sort -u)

test_each_name_conforms() {
  local name installed
  installed=$(cd "$tree/lib/plait" && ls libplait_*.so | sed -E 's/libplait_(.*)\.so/\1/')
  [[ $documented == *shm+ucx* && $installed == *example* ]] || fail 'the names were not found'
  for name in auto $installed $documented shm+example; do
    # It needs a GPU. plugins/nccl tests it on simulated ones.
    [[ $name == nccl ]] && continue
    if ! output=$("$plait" info "$name" 2>&1); then
      [[ -z ${PLAIT_REQUIRE_ALL:-} ]] || fail "$output"
      echo "SKIPPED: $name: $output"
      continue
    fi
    run 0 "$plait" conform "$name" --filter=DIS-5,P2P-8 --ranks=2
    says 'nothing failed'
  done
}

run_tests
