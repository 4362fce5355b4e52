#!/usr/bin/env bash
# The chaos run across three hosts, where the network fails too.
source testing/hosts/harness.sh
export -f on cut_off reset_at reconnect
testing/chaos/driver --hosts="$(<"$HOSTS_DIRECTORY/host1"),$(<"$HOSTS_DIRECTORY/host2"),$(<"$HOSTS_DIRECTORY/host3")" "$@"
