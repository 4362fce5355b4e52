# Runs a list of checks, and counts them. Sourced by .ci/run and tools/checks/release.
passed=0
failed=0
skips=()
failures=()
log=$(mktemp)
idler=
trap '[[ -z $idler ]] || kill -- "-$idler"; rm -f "$log" "$log.idle"' EXIT

attempt() {
  printf '\n=== %s (at %d s)\n' "$*" "$SECONDS"
  "$@" 2>&1 | tee "$log"
  ((PIPESTATUS[0] == 0))
}

# check COMMAND...: counts as one.
check() {
  if attempt "$@"; then ((++passed)); else note_failure "$*" "$log"; fi
}

# note_failure NAME LOG: keeps the telling lines for the end, since a long output may be cut.
note_failure() {
  ((++failed))
  failures+=("--- $1"$'\n'"$({ grep -sE -m 3 -A 8 '^--- .* ranks ---|: Failure|^FAIL|^ERROR|: error: |Sanitizer' "$2" || tail -n 20 "$2"; } | cut -c -400)")
}

# check_tests BAZEL_COMMAND...: counts each test target, and each skip within them.
check_tests() {
  local status=0 before=$failed target skip
  attempt "$@" --keep_going --noshow_progress --color=no || status=1
  for target in $(sed -nE 's|^//([^ ]*) .*PASSED.*|\1|p' "$log"); do
    skip=$(grep -sm1 -E '^SKIPPED: |^\[  SKIPPED \] .* \(' "bazel-testlogs/${target/://}/test.log")
    if [[ -n $skip ]]; then skips+=("//$target: $skip"); else ((++passed)); fi
  done
  for target in $(sed -nE 's@^//([^ ]*) .*(FAILED|TIMEOUT|NO STATUS).*@\1@p' "$log"); do
    note_failure "//$target, in $*" "bazel-testlogs/${target/://}/test.log"
  done
  ((status == 0 || failed > before)) || note_failure "$*" "$log"
}

# begin_when_idle COMMAND...: runs it on whatever the other checks leave of the cores. check_idler
# counts it as one.
begin_when_idle() {
  # Linux weighs sessions against each other before it looks at a process's own priority.
  setsid --wait bash -c '{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec chrt --idle 0 "$@"' - "$@" &>"$log.idle" &
  idler=$!
}

check_idler() {
  if wait "$idler"; then ((++passed)); else note_failure 'what ran when idle' "$log.idle"; fi
  idler=
  printf '\n=== what ran when idle (over at %d s)\n' "$SECONDS"
  cat "$log.idle"
}

conclude() {
  ((${#skips[@]} == 0)) || printf '\n%d skipped:\n%s\n' ${#skips[@]} "$(printf '  %s\n' "${skips[@]}")"
  ((failed == 0)) || printf '\n%s\n' "${failures[@]}"
  printf '\n%d passed, %d failed\n' "$passed" "$failed"
  ((failed == 0 && passed > 0))
}
