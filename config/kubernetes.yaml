# UNTESTED on a node. The API server of Kubernetes 1.34 accepts it, under the restricted pod standard.
#
# Three replicas that share a store. It needs an image from config/Dockerfile, a Valkey or Redis
# server, TLS in front, and a Secret named weir with WEIR_SECRET, WEIR_ADMIN_TOKEN, WEIR_TOKEN_AGENTS,
# STORE_PASSWORD and GITHUB_TOKEN. After a change to either, restart the Deployment.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir
data:
  weir.toml: |
    [server]
    listen = "0.0.0.0:8080"
    threads = 2
    secret_env = "WEIR_SECRET"
    state_dir = "/var/lib/weir"

    [admin]
    listen = "0.0.0.0:9090"
    token_env = "WEIR_ADMIN_TOKEN"

    [store]
    url = "redis://valkey:6379"
    password_env = "STORE_PASSWORD"

    [[caller]]
    name = "agents"
    token_env = "WEIR_TOKEN_AGENTS"

    [[upstream]]
    name = "github"
    url = "https://mcp.example.com/mcp"
    bearer_token_env = "GITHUB_TOKEN"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: weir }
  template:
    metadata:
      labels: { app: weir }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Above the pause before the stop and server.drain together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: weir
          image: registry.example.com/weir:0.1.0
          envFrom:
            - secretRef: { name: weir }
          ports:
            - { name: mcp, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          lifecycle:
            # weir closes its listeners on SIGTERM, so let the Service drop the pod first.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/weir, readOnly: true }
            - { name: state, mountPath: /var/lib/weir }
      volumes:
        - { name: config, configMap: { name: weir } }
        - { name: state, emptyDir: {} }
---
# The admin port is left out: reach it with `kubectl port-forward`, and limit it by a NetworkPolicy.
apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: { app: weir }
  ports:
    - { name: mcp, port: 80, targetPort: mcp }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weir
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: weir }
