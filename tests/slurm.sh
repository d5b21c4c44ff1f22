#!/usr/bin/env bash
# Run a command beside a private one-node Slurm that listens on loopback only, then stop that Slurm.
#
#   sudo apt-get install slurmctld slurmd slurm-client munge iproute2
#   sudo bash tests/slurm.sh .venv/bin/python -m pytest tests/test_sweep_slurm.py
#
# It needs root. Slurm's srun listens on every interface, so all of it runs in a network namespace that has
# only loopback. Jobs in the partition `urgent` pre-empt and requeue those in `main`.
set -euo pipefail

if [[ $# -eq 0 || $EUID -ne 0 ]]; then
    echo "Usage, as root: bash tests/slurm.sh COMMAND..." >&2
    exit 2
fi
if [[ ${1} != --inside ]]; then
    exec unshare --net bash "${BASH_SOURCE[0]}" --inside "$@"
fi
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name on a machine whose only address is 127.0.0.1

state=$(mktemp -d)
chmod 755 "$state"
daemons=()
stop() {
    if [[ ${#daemons[@]} -eq 3 ]]; then
        timeout 10 scancel --me || true
        for _ in {1..50}; do [[ -n $(timeout 5 squeue --noheader) ]] && sleep 0.2 || break; done
    fi
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$state"
}
trap stop EXIT

export SLURM_CONF=$state/slurm.conf SPLATMERGE_TEST_SLURM=1
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
CONF

mungekey --create --keyfile "$state/munge.key"
munged --foreground --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munged.pid" --seed-file "$state/munged.seed" >"$state/munged.log" 2>&1 &
daemons+=($!)
for _ in {1..50}; do [[ -S $state/munge.socket ]] || sleep 0.1; done
slurmctld -D >"$state/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N node >"$state/slurmd.log" 2>&1 &
daemons+=($!)

deadline=$((SECONDS + 30))
until [[ $(timeout 5 sinfo --noheader --partition main --format %t 2>/dev/null) == idle ]]; do
    if ((SECONDS > deadline)); then
        echo "Slurm did not start:" >&2
        tail "$state"/*.log >&2
        exit 1
    fi
    sleep 0.5
done
"$@"
