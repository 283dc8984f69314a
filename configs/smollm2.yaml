# A small chat model that needs no GPU and no token. It takes a GPU if there is one.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          name: smollm2
