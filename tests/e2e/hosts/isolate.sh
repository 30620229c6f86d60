#!/usr/bin/env bash
# Usage: isolate.sh COMMAND...
# Runs COMMAND in network, PID and mount namespaces of its own. They have no route out, so Ray can't reach the cloud
# metadata addresses that it asks by habit, and every process in them ends with COMMAND.
set -euo pipefail

if [[ $$ != 1 ]]; then
    [[ $(id -u) == 0 ]] || { echo "These tests need root, to make network namespaces." >&2; exit 1; }
    exec unshare --net --pid --uts --mount --mount-proc --fork --kill-child bash "$0" "$@"
fi

ip link set lo up
mount -t tmpfs tmpfs /run
hostname site
TWOSTROKE_ISOLATED=1 "$@" &
wait $! # process 1 reaps orphans while it waits
