# For KubeRay 1.6 or later. Build the Dockerfile and put its name in both `image` keys, then:
#   kubectl create secret generic rayllm --from-literal=HF_TOKEN=... --from-literal=API_KEYS=...
#   kubectl apply -f deploy/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rayllm
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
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
          api_keys_env: API_KEYS
          ingress_resources: {head: 0.05}
          models:
            - model: meta-llama/Llama-3.1-8B-Instruct
              name: llama3
              engine: {device: cuda, max_model_len: 16384}
              max_surge_percent: 25  # the cluster can grow
        deployments:  # a change here restarts no replica
          - name: Model-llama3
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 256, upscale_delay_s: 10}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        resources: '"{\"head\": 1}"'
      template:
        spec:
          containers:
            - name: ray-head
              image: example.com/rayllm:latest
              envFrom: [{secretRef: {name: rayllm}}]
              resources:
                limits: {cpu: "8", memory: 16Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: example.com/rayllm:latest
                envFrom: [{secretRef: {name: rayllm}}]
                resources:
                  limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
