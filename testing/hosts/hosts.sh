# Several hosts on one machine: namespaces with their own network, name and shared memory, joined by a
# bridge. Sourced. Host N is `hostN`, at 10.77.0.N and fd77::N on eth0, and at 10.88.0.N on eth1. As on
# Debian, each maps its own name to loopback. Nothing outside can be reached.

# own_network "$0" "$@": runs the script again in namespaces that end with it, and everything in them.
# Succeeds in that second run. If it is not allowed, fails with the reason in $why_not.
own_network() {
  [[ -n ${PLAIT_OWN_NETWORK:-} ]] && return
  local enter=(unshare --net --mount --pid --fork --kill-child --mount-proc) tool
  ((EUID == 0)) || enter+=(--map-root-user)
  PATH=$PATH:/usr/sbin:/sbin
  for tool in ip nft nsenter unshare; do
    why_not="$tool is not installed"
    command -v "$tool" >/dev/null || return 1
  done
  why_not="no right to make network namespaces: $("${enter[@]}" sh -c 'mount -t sysfs none /sys &&
    ip link add name hub type bridge && ip link add name a type veth && nft add table inet t' 2>&1)" ||
    return 1
  PLAIT_OWN_NETWORK=1 exec "${enter[@]}" bash "$@"
}

# make_hosts COUNT DIRECTORY
make_hosts() {
  local host other
  export HOSTS_DIRECTORY=$2
  ip link set lo up
  ip link add name hub up type bridge
  for ((host = 1; host <= $1; ++host)); do
    for ((other = 1; other <= $1; ++other)); do
      ((other == host)) && echo "127.0.1.1 host$other" || echo "10.77.0.$other host$other"
    done >"$2/hosts$host"
    echo '127.0.0.1 localhost' >>"$2/hosts$host"
    mkfifo "$2/pid$host"
    unshare --net --ipc --uts --mount sh -c 'echo $$ >"$0"; exec sleep infinity' "$2/pid$host" &
    disown
    cp "$2/pid$host" "$2/host$host"
    for other in 0 1; do
      ip link add name "port$host-$other" up master hub type veth peer name "eth$other" netns "$(<"$2/host$host")"
    done
    on "$host" sh -ec "hostname host$host; mount -t sysfs none /sys; mount -t tmpfs none /dev/shm
      mount --bind '$2/hosts$host' /etc/hosts
      echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
      for device in lo eth0 eth1; do ip link set \$device up; done
      ip address add 10.77.0.$host/24 dev eth0; ip address add 10.88.0.$host/24 dev eth1
      ip address add fd77::$host/64 dev eth0 nodad" || return
  done
}

# on HOST COMMAND...
on() {
  nsenter --target "$(<"$HOSTS_DIRECTORY/host$1")" --net --ipc --uts --mount --wdns="$PWD" "${@:2}"
}

# bytes_sent HOST DEVICE
bytes_sent() { on "$1" cat "/sys/class/net/$2/statistics/tx_bytes"; }

# cut_off HOST: it drops every packet to or from the others.
cut_off() {
  on "$1" nft -f - <<<'table inet cut {
    chain in { type filter hook input priority 0; iifname != "lo" drop; }
    chain out { type filter hook output priority 0; oifname != "lo" drop; }
  }'
}
# reset_at HOST: it answers every packet to or from the others with a RST, as a firewall may.
reset_at() {
  on "$1" nft -f - <<<'table inet cut {
    chain in { type filter hook input priority 0; iifname != "lo" tcp flags & rst == 0 reject with tcp reset; }
    chain out { type filter hook output priority 0; oifname != "lo" tcp flags & rst == 0 reject with tcp reset; }
  }'
}
# mute HOST: it sends no data, but still opens, closes and resets connections.
mute() {
  on "$1" nft -f - <<<'table inet cut {
    chain out { type filter hook output priority 0; oifname != "lo" tcp flags & psh != 0 drop; }
  }'
}
reconnect() { on "$1" nft delete table inet cut; }

# job "HOST HOST..." COMMAND...: runs a rank on each, with plain variables. Returns the highest exit
# code. $RANK in an argument is the rank's.
job() {
  local places=($1) rank pids=() pid worst=0
  shift
  for rank in "${!places[@]}"; do
    RANK=$rank WORLD_SIZE=${#places[@]} on "${places[rank]}" "${@//\$RANK/$rank}" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do
    wait "$pid" || worst=$(($? > worst ? $? : worst))
  done
  return "$worst"
}

# across_by_mpirun PREFIX HOST:SLOTS,... ARGUMENTS...: Open MPI's mpirun, started on host 1.
across_by_mpirun() {
  local agent=$HOSTS_DIRECTORY/agent
  printf '#!/usr/bin/env bash\n%s\nwhile [[ $1 == -* ]]; do shift; done\non "${1#host}" sh -c "${*:2}"\n' \
    "$(declare -f on)" >"$agent"
  chmod +x "$agent"
  on 1 "$1/bin/mpirun" --allow-run-as-root --host "$2" --bind-to none --prtemca plm_ssh_agent "$agent" \
    --prtemca plm_ssh_no_tree_spawn 1 --prtemca prte_if_include eth0 "${@:3}"
}

# across_by_slurm "HOST HOST..." COMMAND...: as `job`, but with the variables that srun sets.
across_by_slurm() {
  local places=($1)
  job "$1" env -u RANK -u WORLD_SIZE -u MASTER_ADDR -u MASTER_PORT 'SLURM_PROCID=$RANK' \
    SLURM_NTASKS=${#places[@]} SLURM_STEP_NUM_TASKS=${#places[@]} SLURM_JOB_ID=77 SLURM_STEP_ID=0 \
    "SLURM_STEP_NODELIST=host[1-${places[-1]}]" "${@:2}"
}
