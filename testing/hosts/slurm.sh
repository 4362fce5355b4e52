# A real Slurm on the hosts of hosts.sh, with four CPUs on each. Sourced, by root. Its daemons end
# with the namespaces.

# start_slurm COUNT DIRECTORY: the controller is on host 1. Slurm's commands then work on every host.
start_slurm() {
  local host
  mkdir -p -m 755 "$2" "$2/state"
  (umask 077 && head -c 128 /dev/urandom >"$2/munge.key")
  export SLURM_CONF=$2/slurm.conf
  cat >"$SLURM_CONF" <<END
ClusterName=plait
SlurmctldHost=host1(10.77.0.1)
SlurmUser=root
AuthInfo=socket=$2/munge.socket
StateSaveLocation=$2/state
SlurmctldPidFile=$2/slurmctld.pid
SlurmctldLogFile=$2/slurmctld.log
SlurmdSpoolDir=$2/spool-%n
SlurmdPidFile=$2/slurmd-%n.pid
SlurmdLogFile=$2/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
LaunchParameters=use_interactive_step
MailProg=/bin/true
MpiDefault=none
NodeName=host[1-$1] NodeAddr=10.77.0.[1-$1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
  # Version 2 would ask the machine's systemd for a scope. No plugin above uses a cgroup.
  echo 'CgroupPlugin=cgroup/v1' >"$2/cgroup.conf"
  on 1 munged --force --key-file="$2/munge.key" --socket="$2/munge.socket" --pid-file="$2/munge.pid" \
    --log-file="$2/munge.log" --seed-file="$2/munge.seed" || return
  on 1 slurmctld || return
  for ((host = 1; host <= $1; ++host)); do on "$host" slurmd || return; done
  local deadline=$((SECONDS + 60))
  until [[ $(on 1 sinfo --noheader --states=idle --format=%D) == "$1" ]]; do
    ((SECONDS < deadline)) || { tail "$2"/slurm*.log >&2 && return 1; }
    sleep 0.2
  done
}
