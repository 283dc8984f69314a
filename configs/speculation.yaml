# A model whose smaller sibling drafts for it. `speculative_model: ngram` drafts from the prompt instead.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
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
