# For aws-cluster.yaml. Losing the proxy or an ingress loses its streams, so they stay on the head.
proxy_location: HeadOnly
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
      ingress_resources: {head: 0.05}
      models:
        - model: Qwen/Qwen3-8B
          name: qwen3
          engine: {device: cuda, max_model_len: 16384}
          max_surge_percent: 25  # the cluster can grow
    deployments:  # a change here restarts no replica
      - name: Model-qwen3
        autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 256, upscale_delay_s: 10}
