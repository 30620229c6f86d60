# Serve a model on GPU instances that Ray starts on AWS. Fill in the lines marked SET, then, from the checkout's root:
#
#     pip install '.[ray]' boto3
#     ray up deploy/cluster-aws.yaml
#     ray attach deploy/cluster-aws.yaml --port-forward 8000
#
# The API stays on the head's loopback. The instances cost money until `ray down`. See docs/deploy.md.
cluster_name: twostroke
max_workers: 4

provider:
  type: aws
  region: us-west-2 # SET
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &instance
      InstanceType: g6e.2xlarge # one L40S
      ImageId: IMAGE_ID # SET: an Ubuntu 24.04 image with NVIDIA's driver, such as the Deep Learning Base GPU AMI
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3 }
  gpu:
    min_workers: 1 # Ray adds more, up to max_workers, when `twostroke serve` or `twostroke scale` needs them
    max_workers: 4
    resources: {}
    node_config: *instance

head_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh head
  # SET: the model, and any flags of `twostroke serve`. The timeout lets a new instance boot and install torch.
  - ~/twostroke/deploy/ray-node.sh serve Qwen/Qwen3-8B --device cuda --prefill 1 --decode 1 --placement-timeout 1800

worker_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh worker

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=600 gcc python3-dev python3-venv
  - ~/twostroke/deploy/ray-node.sh install

# The head starts the other instances, with boto3. Ray's default would install it outside the environment that runs Ray.
head_setup_commands:
  - ~/.twostroke/venv/bin/python -m pip install --quiet boto3

file_mounts:
  ~/twostroke: .

rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]
