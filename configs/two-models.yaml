# One model that is always up, and one that starts when it is asked for. With GPUs, each takes one;
# add `resources: {num_gpus: 0.5}` to both, and they share one.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
controller_options:  # Ray's HAProxy mode. docs/scaling.md explains each line.
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure empty-response"
      RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: "leastconn\n no option splice-request"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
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
