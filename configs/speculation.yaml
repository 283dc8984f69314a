# A model whose smaller sibling drafts for it. `speculative_model: ngram` drafts from the prompt instead.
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
        - model: HuggingFaceTB/SmolLM2-360M-Instruct
          name: smollm2
          engine:
            speculative_model: HuggingFaceTB/SmolLM2-135M-Instruct
            num_speculative_tokens: 4
