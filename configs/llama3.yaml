# Llama 3.1 8B on one GPU. The model is gated: set HF_TOKEN, or give a folder as `model`.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: meta-llama/Llama-3.1-8B-Instruct
          name: llama3
          engine: {max_model_len: 16384}
          autoscaling: {min_replicas: 1, max_replicas: 1}
