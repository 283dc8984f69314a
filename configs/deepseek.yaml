# DeepSeek-V3 in FP8 on the eight 141 GB GPUs of one node. Every GPU caches the whole latent.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: deepseek-ai/DeepSeek-V3
          name: deepseek
          engine: {device: cuda, tensor_parallel_size: 8, max_model_len: 131072}
          autoscaling: {min_replicas: 1, max_replicas: 2}
