# Gemma 4 26B-A4B on one 80 GB GPU.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: google/gemma-4-26B-A4B-it
          name: gemma4
          engine: {device: cuda, max_model_len: 131072}
          autoscaling: {min_replicas: 1, max_replicas: 2}
