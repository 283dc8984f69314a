# Qwen3.5 27B on one 80 GB GPU. Qwen/Qwen3.5-35B-A3B-FP8 fits there too.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: Qwen/Qwen3.5-27B
          name: qwen3.5
          engine: {device: cuda, max_model_len: 65536}
          autoscaling: {min_replicas: 1, max_replicas: 2}
