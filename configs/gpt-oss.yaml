# gpt-oss-20b on one GPU. Its experts stay in MXFP4.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: openai/gpt-oss-20b
          name: gpt-oss
          engine: {device: cuda}
          autoscaling: {min_replicas: 1, max_replicas: 2}
