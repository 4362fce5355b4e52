#!/usr/bin/env bash
source testing/harness/shell.sh
command -v python3 >/dev/null || skip_for_lack 'it needs python3'
PYTHONPATH=tools/benchmarks exec python3 -B -m racing.turns_test
