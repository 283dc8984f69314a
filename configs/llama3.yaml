# Llama 3.1 8B on one GPU. The model is gated: set HF_TOKEN, or give a folder as `model`.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
controller_options:  # Ray's proxy calls over gRPC, which is faster. See docs/scaling.md.
  runtime_env:
    env_vars:
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2000000000"  # or a reply over 4 MiB fails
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
