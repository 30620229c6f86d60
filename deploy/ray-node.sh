#!/usr/bin/env bash
# What `ray up` runs on each node:  ray-node.sh install | head | worker | serve MODEL [flags] | stop
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
environment=$HOME/.twostroke/venv
export PATH=$environment/bin:$PATH

# `ray up` sets these. The second autoscaler does not start a list of hosts, and one thread would starve the kernels.
unset RAY_enable_autoscaler_v2 RAY_CLOUD_INSTANCE_ID RAY_NODE_TYPE_NAME OMP_NUM_THREADS
export RAY_USAGE_STATS_ENABLED=0

start_ray() {
    ray stop >/dev/null
    ulimit -Sn hard || true # as in Ray's own start commands: a login's 1,024 open files are too few for it
    # The node goes by the address at which ssh reached it. Ray's object store stays empty.
    read -r _ _ address _ <<<"$SSH_CONNECTION"
    ray start --node-ip-address="$address" --object-store-memory=100000000 "$@"
}

up() {
    # `ray up --restart-only` and `ray rsync-up` renew this script but not the package, which may have the older name.
    local module=twostroke.deploy.ray.up
    python -P -c 'import twostroke.deploy.ray' 2>/dev/null || module=twostroke.deploy.ray_up
    python -P -m "$module" "$@"
}

case ${1:-} in
install)
    [[ -x $environment/bin/pip ]] || "${PYTHON:-python3}" -m venv "$environment"
    "$checkout/scripts/install-torch.sh" "$environment/bin/python"
    # Built from a copy, since the head hands its checkout on to the other nodes.
    copy=$(mktemp -d)
    trap 'rm -rf "$copy"' EXIT
    cp -R "$checkout/." "$copy"
    python -m pip install --quiet "${copy}[ray]"
    # `ray down` and `ray exec` look for their commands in a login shell.
    line="export PATH=$environment/bin:\$PATH"
    grep -qxF "$line" ~/.bashrc 2>/dev/null || echo "$line" >>~/.bashrc
    ;;
head)
    up --stop
    start_ray --head --port=6379 --include-dashboard=false --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
    ;;
worker)
    start_ray --address="$RAY_HEAD_IP:6379"
    ;;
serve)
    up "${@:2}"
    ;;
stop)
    up --stop
    ;;
*)
    echo "usage: ray-node.sh install | head | worker | serve MODEL [flags] | stop" >&2
    exit 2
    ;;
esac
