# Two replicas in front of a Redis that you provide, for Kubernetes 1.30 or newer.
# It needs the image and a Secret named "tallybox": see docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tallybox
data:
  tallybox.toml: |
    listen = "0.0.0.0:50051"
    # The kubelet's gRPC probes speak no TLS, so they have a port of their own.
    health_listen = "0.0.0.0:50052"
    metrics_listen = "0.0.0.0:9464"
    # As many as the CPUs requested.
    workers = 2
    # gRPC connections are long. Ending them now and then spreads callers over new replicas.
    max_connection_age = "10m"

    [[clients]]
    name = "app"
    token_file = "/run/secrets/tallybox/app-token"
    namespaces = ["app"]
    access = "write"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tallybox
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: tallybox }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tallybox }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: tallybox }
      containers:
        - name: tallybox
          image: tallybox:0.2.0
          env:
            - name: TALLYBOX_CONFIG
              value: /etc/tallybox/tallybox.toml
            - name: TALLYBOX_REDIS_URL
              valueFrom:
                secretKeyRef: { name: tallybox, key: redis-url }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          # Ready while Redis answers.
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
          # Alive whatever Redis does, since a restart would not mend Redis.
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service stop sending new connections before the drain begins.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: "2", memory: 128Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/tallybox, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/tallybox, readOnly: true }
      volumes:
        - name: config
          configMap: { name: tallybox }
        - name: secrets
          secret: { secretName: tallybox }
---
apiVersion: v1
kind: Service
metadata:
  name: tallybox
spec:
  selector: { app.kubernetes.io/name: tallybox }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tallybox
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: tallybox }
