# One GPU node on any cloud, or on Kubernetes. From the root of a checkout, with RAYLLM_API_KEYS exported:
#   sky launch -c rayllm deploy/skypilot.yaml --secret RAYLLM_API_KEYS
#   sky status --endpoint 8000 rayllm
name: rayllm

resources:
  accelerators: {H100: 1, A100-80GB: 1, L40S: 1}
  image_id: docker:nvidia/cuda:13.0.0-devel-ubuntu24.04  # its nvcc compiles the kernels
  disk_size: 256
  ports: 8000

workdir: .

envs:
  MODEL: Qwen/Qwen3-8B  # or s3://bucket/folder, gs://bucket/folder
  MAX_MODEL_LEN: 16384

secrets:
  RAYLLM_API_KEYS: null  # required, since the port is open to the internet
  HF_TOKEN: ""

# SkyPilot runs a Ray of its own, on other ports. This environment keeps the two versions apart.
setup: |
  set -e
  sudo apt-get update && sudo apt-get install --yes python3-venv
  /usr/bin/python3 -m venv ~/rayllm-env
  PATH=/usr/local/cuda/bin:$PATH ~/rayllm-env/bin/pip install ".[cuda13,buckets]"

run: |
  unset RAY_ADDRESS
  ~/rayllm-env/bin/rayllm serve "$MODEL" --host 0.0.0.0 --port 8000 --api-keys-env RAYLLM_API_KEYS \
    --device cuda --max-model-len "$MAX_MODEL_LEN" --tensor-parallel-size "$SKYPILOT_NUM_GPUS_PER_NODE"
