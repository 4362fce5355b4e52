#!/usr/bin/env bash
# conformance_test.sh PLACES BACKEND [FLAGS]: the suite across hosts, with a process on each of PLACES.
source testing/hosts/harness.sh
across_by_slurm "${1//,/ }" "$conform" --level=smoke "${@:2}" ${XML_OUTPUT_FILE:+"--report=$XML_OUTPUT_FILE"} \
  ${TESTBRIDGE_TEST_ONLY:+"--filter=$TESTBRIDGE_TEST_ONLY"}
