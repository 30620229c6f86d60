# Serve a model on hosts that you can reach by ssh. Fill in the lines marked SET, then, from the checkout's root:
#
#     ray up deploy/cluster.yaml
#
# Each host needs Python 3.11 or later (the same version on all), its venv module, and rsync. See docs/deploy.md.
cluster_name: twostroke

provider:
  type: local
  head_ip: HEAD_ADDRESS # SET
  worker_ips: [WORKER_ADDRESSES] # SET: the other hosts, separated by commas

auth:
  ssh_user: SSH_USER # SET
  ssh_private_key: ~/.ssh/id_ed25519 # SET: Ray copies it to the head, which sets up the other hosts

auth_mode: token

head_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh head
  # SET: the model, and any flags of `twostroke serve`
  - ~/twostroke/deploy/ray-node.sh serve HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 1 --host 0.0.0.0

worker_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh worker

setup_commands:
  - ~/twostroke/deploy/ray-node.sh install

file_mounts:
  ~/twostroke: .

rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]
