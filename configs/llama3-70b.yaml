# Llama 3.1 70B on four 80 GB GPUs of one node. The model is gated: set HF_TOKEN, or give a folder.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: meta-llama/Llama-3.1-70B-Instruct
          name: llama3-70b
          engine: {device: cuda, tensor_parallel_size: 4, max_model_len: 32768}
          autoscaling: {min_replicas: 1, max_replicas: 2, target_cache_usage: 0.7}
