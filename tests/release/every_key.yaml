# Every key that the manual of 0.1.0 lists. The test fills in the paths.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}
proxy_location: HeadOnly
controller_options: {runtime_env: {env_vars: {RAY_SERVE_PROXY_USE_GRPC: "1"}}}
applications:
  - name: llm
    route_prefix: /
    import_path: rayllm.deployments:build_app
    args:
      api_keys: ['sha256:2a8a1240f50636655520ac8ed22aa29473b8517b4abfdbc3bc03bcad73fc8849']
      api_keys_env: MORE_KEYS
      ingress_resources: {head: 0.01}
      chunks_per_second: 2000
      cors_origins: ["*"]
      log_prompts: true
      models:
        - model: $model
          name: first
          adapters: {pirate: $adapter}
          max_ongoing_requests: 8
          max_queued_requests: 8
          queue_timeout_s: 60
          step_timeout_s: 60
          drain_timeout_s: 60
          resources: {num_gpus: 0.5, num_cpus: 1, accelerator_type: H100, custom: {fast: 1}}
          autoscaling:
            min_replicas: 0
            max_replicas: 2
            downscale_delay_s: 300
            downscale_to_zero_delay_s: 600
            target_ongoing_requests: 4
            upscale_delay_s: 5
            target_cache_usage: 0.7
            target_waiting: 2
          engine:
            tokenizer: $model
            revision: main
            tokenizer_revision: main
            download_dir: $scratch
            load_format: safetensors
            dtype: bfloat16
            device: cuda
            seed: 1
            max_model_len: 128
            max_num_seqs: 8
            max_num_batched_tokens: 64
            block_size: 16
            gpu_memory_utilization: 0.4
            num_gpu_blocks_override: 64
            swap_space: 1
            enable_prefix_caching: false
            enforce_eager: true
            max_logprobs: 5
            skip_tokenizer_init: false
            chat_template: "{{ messages[0].content }}"
            disable_log_stats: true
            max_parallel_loading_workers: 1
            quantization: fp8
            kv_cache_dtype: fp8
            speculative_model: ngram
            num_speculative_tokens: 3
            speculative_max_model_len: 64
            ngram_prompt_lookup_min: 2
            ngram_prompt_lookup_max: 3
            enable_lora: true
            max_loras: 2
            max_lora_rank: 8
            trust_remote_code: true
            tokenizer_mode: auto
            enable_chunked_prefill: true
            worker_use_ray: true
        - model: $model
          name: second
          engine:
            tensor_parallel_size: 2
            pipeline_parallel_size: 2
            kv_cache_dtype: fp8_e4m3
            quantization_param_path: $scratch/kv_cache_scales.json
            load_format: tensorizer
            model_loader_extra_config:
              tensorizer_uri: $scratch/model.tensors
              encryption_keyfile: $scratch/model.key
              s3_endpoint: http://127.0.0.1:9000
