# The first stage compiles the kernels, which needs nvcc and no GPU.
FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

# torch's wheel brings CUDA's libraries and NCCL. KubeRay's probes call wget, and tensorizer needs the rest.
FROM python:3.12-slim
RUN apt-get update && apt-get install --yes --no-install-recommends wget curl libsodium23 && rm -r /var/lib/apt/lists
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[buckets,cuda13,tensorizer,tokenizers]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_worker_niceness=0
EXPOSE 8000
# It needs a key: docker run -p 8000:8000 -e RAYLLM_API_KEYS IMAGE. `rayllm serve` runs Ray's HAProxy mode.
CMD ["rayllm", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0", "--api-keys-env", "RAYLLM_API_KEYS"]
