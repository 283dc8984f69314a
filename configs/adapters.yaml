# A model with a LoRA adapter, which clients ask for as "pirate". `examples/adapters.py` makes the folder.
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
          engine: {max_loras: 4, max_lora_rank: 16}
          adapters: {pirate: adapters/pirate}
