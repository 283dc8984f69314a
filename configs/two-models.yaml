# One model that is always up, and one that starts when it is asked for. With GPUs, each takes one;
# add `resources: {num_gpus: 0.5}` to both, and they share one.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          name: small
          autoscaling: {min_replicas: 1, max_replicas: 2}
        - model: HuggingFaceTB/SmolLM2-360M-Instruct
          name: larger
          autoscaling: {min_replicas: 0, max_replicas: 1, downscale_delay_s: 300}
