# For aws-cluster.yaml. Losing the proxy or the ingress loses their streams, so both stay on the head.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      ingress_resources: {head: 0.1}
      models:
        - model: Qwen/Qwen3-8B
          name: qwen3
          engine: {device: cuda, max_model_len: 16384}
          autoscaling: {min_replicas: 1, max_replicas: 4}
