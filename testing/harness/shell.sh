# For tests of commands. Sourced; the test ends by calling run_tests.
set -uo pipefail
failures=0
tree=$PWD/${PLAIT_TREE:-}
# `plait conform` runs this program.
conform=$tree/libexec/plait/conformance
# Only //tools:plait has the CLI.
plait=$tree/bin/plait

fail() {
  echo "FAILED in $current: $*" >&2
  failures=$((failures + 1))
}

# skip REASON: ends the whole test. .ci/run counts these lines.
skip() {
  echo "SKIPPED: $*"
  exit $((failures > 0))
}

# skip_for_lack REASON: likewise, for something that tools/bazel installs, and CI must have.
skip_for_lack() {
  [[ -z ${PLAIT_REQUIRE_ALL:-} ]] && skip "$@"
  echo "FAILED, since PLAIT_REQUIRE_ALL is set: $*" >&2
  exit 1
}

# run CODE COMMAND...: expects that exit code, and leaves all that it printed in $output.
run() {
  local wanted=$1 code=0
  shift
  output=$("$@" 2>&1 </dev/null) || code=$?
  ((code == wanted)) || fail "\`$*\` exited with $code, not $wanted:"$'\n'"$output"
}

says() {
  local text
  for text; do
    [[ $output == *"$text"* ]] || fail "\"$text\" is missing from:"$'\n'"$output"
  done
}

does_not_say() { [[ $output != *"$1"* ]] || fail "\"$1\" should not be in:"$'\n'"$output"; }

# Runs each function whose name starts with test_, in a directory of its own.
run_tests() {
  local directory
  for current in $(compgen -A function "test_${TESTBRIDGE_TEST_ONLY:-}"); do
    echo "== $current (at $SECONDS s)"
    directory=$(mktemp -d "$TEST_TMPDIR/XXXXXX") && cd "$directory" || exit 1
    "$current"
  done
  [[ -n ${current:-} ]] || { echo 'FAILED: no test matches the filter' >&2 && exit 1; }
  exit $((failures > 0))
}
