# Serve a model on GPU instances that Ray starts on AWS. Fill in the lines marked SET, then, from the checkout's root:
#
#     pip install boto3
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
    min_workers: 1 # Ray adds more, up to max_workers, when `twostroke scale` asks for them
    max_workers: 4
    resources: {}
    node_config: *instance

head_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh head
  # SET: the model, and any flags of `twostroke serve`
  - ~/twostroke/deploy/ray-node.sh serve Qwen/Qwen3-8B --device cuda --prefill 1 --decode 1

worker_start_ray_commands:
  - ~/twostroke/deploy/ray-node.sh worker

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=600 gcc python3-dev python3-venv
  - ~/twostroke/deploy/ray-node.sh install

# Left out, these would default to commands that install another Ray.
head_setup_commands: []
worker_setup_commands: []

file_mounts:
  ~/twostroke: .

rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]
