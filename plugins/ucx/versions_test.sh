#!/usr/bin/env bash
# The same plugin binary on a recent UCX. tools/checks/release runs the whole suite on it.
source testing/harness/shell.sh
export PLAIT_UCX_ROOT=$(<external/plait_ucx_1_22/prefix)
[[ -n $PLAIT_UCX_ROOT ]] || skip_for_lack 'UCX 1.22 needs micromamba, mamba or conda'

test_it_is_that_version_which_loads() {
  PLAIT_DEBUG=1 run 0 "$plait" info ucx
  says 'loaded UCX 1.22'
}

test_p2p_and_failures_conform() {
  local tests='P2P-*,DTH-*,SIL-3,GRP-10,REQ-9,COL-3'
  run 0 "$plait" conform ucx --level=smoke --ranks=2,3 --filter="$tests"
  UCX_TLS=tcp run 0 "$plait" conform ucx --level=smoke --ranks=2,3 --filter="$tests"
}

run_tests
