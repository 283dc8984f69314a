# For KubeRay. Build the Dockerfile and put its name in both `image` keys, then:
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
    applications:
      - name: llm
        route_prefix: /
        import_path: rayllm.deployments:build_app
        args:
          api_keys_env: API_KEYS
          ingress_resources: {head: 0.1}
          models:
            - model: meta-llama/Llama-3.1-8B-Instruct
              name: llama3
              engine: {device: cuda, max_model_len: 16384}
              autoscaling: {min_replicas: 1, max_replicas: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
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
                limits: {cpu: "4", memory: 16Gi}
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
