# For Ray's cluster launcher: an on-demand head for the ingress, and spot GPU workers.
# Build the wheel (`pip wheel --no-deps -w dist .`, with nvcc), set the two AMIs, and then:
#   ray get-auth-token --generate
#   ray up deploy/aws-cluster.yaml
#   ray exec deploy/aws-cluster.yaml 'serve deploy ~/deploy/aws-serve.yaml'
#   ray attach deploy/aws-cluster.yaml -p 8000
cluster_name: rayllm
max_workers: 4
idle_timeout_minutes: 10
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {head: 1}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-00000000000000000  # Ubuntu 24.04
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: p5.4xlarge
      ImageId: ami-00000000000000000  # Ubuntu 24.04 with an NVIDIA driver for CUDA 13
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
file_mounts:
  ~/dist: dist
  ~/deploy: deploy
  ~/.ray/auth_token: ~/.ray/auth_token
setup_commands:
  - sudo apt-get update && sudo apt-get install --yes python3-venv
  - python3 -m venv ~/env && ~/env/bin/pip install boto3 "$(echo ~/dist/rayllm-*.whl)[cuda13]"
  - echo 'export PATH=~/env/bin:$PATH RAY_worker_niceness=0' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
