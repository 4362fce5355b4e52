#!/usr/bin/env bash
# For device memory, the mismatch check crosses hosts on the control mesh. NCCL is simulated.
source testing/hosts/harness.sh
SIMULATED_NCCL_DIRECTORY=$(mktemp -d -p /tmp)
trap 'rm -r "$SIMULATED_NCCL_DIRECTORY"' EXIT
export SIMULATED_NCCL_DIRECTORY LD_LIBRARY_PATH=$PWD/testing/devices
across_by_slurm '1 1 2' "$conform" nccl --level=smoke --filter='COL-[19],DIS-[13678],DTH-[14],GRP-4,P2P-2,REC-4,SIL-1'
