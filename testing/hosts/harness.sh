# For tests that span hosts. Sourced; makes three of them.
source testing/harness/shell.sh
source testing/hosts/hosts.sh
own_network "$0" "$@" || skip "$why_not"
make_hosts 3 "$(mktemp -d "$TEST_TMPDIR/XXXXXX")" || exit 1
for backend in gloo ucx; do
  status=$(on 1 "$conform" $backend --filter=World --ranks=1 2>&1) || (($? != 2)) || skip_for_lack "$status"
done

member=$PWD/testing/hosts/member
export PLAIT_PLUGIN_PATH=$tree/lib/plait PLAIT_JOB_SECRET=hosts MASTER_ADDR=10.77.0.1 MASTER_PORT=29500

# says_times COUNT TEXT
says_times() {
  (($(grep -oF -- "$2" <<<"$output" | wc -l) == $1)) || fail "\"$2\" is not $1 times in:"$'\n'"$output"
}
