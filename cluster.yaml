# For `ray up`, from the root of a checkout. It has never been launched: see docs/cluster.md.
cluster_name: raywei
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # A stopped instance loses its NVMe, and Ray would restart it without making the root again.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps ranks off the head, and the head out of a prewarm
    node_config:
      InstanceType: m6i.xlarge
      # Replace it with your region's Deep Learning Base AMI, which mounts the NVMe. This SSM parameter holds its id:
      # /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  llm:
    min_workers: 1  # the store ends with its instance, so keep one peer for new workers to copy from
    max_workers: 4
    resources: {}  # Ray fills these in from the instance type
    labels: {pool: llm}
    node_config:
      InstanceType: g6.12xlarge  # 4 GPUs and 192 GiB, of which /dev/shm may take half
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  /home/ubuntu/wheels: dist  # raywei is not on PyPI: `pip wheel --no-deps -w dist .`
  /home/ubuntu/plan.yaml: examples/plan.yaml

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  - python3 -m venv ~/venv
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >> ~/.bashrc
  - pip install 'ray[default]==2.61.0' ~/wheels/raywei-*.whl
  - pip install --force-reinstall --no-deps ~/wheels/raywei-*.whl  # a rebuilt wheel has the same version

head_setup_commands:
  - pip install boto3

worker_setup_commands:
  - mountpoint /opt/dlami/nvme  # fail here, rather than fill the boot disk
  - sudo install -d -o ubuntu -g ubuntu -m 0700 /opt/dlami/nvme/raywei /opt/dlami/nvme/huggingface

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
  # Warms each worker as it joins. As a job it outlives this ssh connection, and `ray job logs` shows its progress.
  - ray job submit --address=http://127.0.0.1:8265 --no-wait -- raywei prewarm -f /home/ubuntu/plan.yaml --watch

worker_start_ray_commands:
  - ray stop
  # Each command has a shell of its own, so the variables go on the one that starts the raylet.
  # raywei may fill half of this 64 GiB object store.
  - >-
    ulimit -n 65536;
    RAYWEI_ROOT=/opt/dlami/nvme/raywei HF_HOME=/opt/dlami/nvme/huggingface
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=68719476736
