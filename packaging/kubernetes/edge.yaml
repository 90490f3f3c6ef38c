apiVersion: apps/v1
kind: Deployment
metadata: { name: edge }
spec:
  replicas: 2
  selector: { matchLabels: { app: edge } }
  strategy: { rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  template:
    metadata:
      labels: { app: edge }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      runtimeClassName: kata-qemu-snp
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause below, timeouts.drain, and some to spare.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: edge } }
      containers:
        - name: edge
          image: phoenix
          args: [edge, /etc/phoenix/edge.toml, --state, /state]
          # Root in its own VM, to ask the processor for evidence. Without the runtime class it
          # would be root on the node.
          securityContext: { privileged: true, runAsUser: 0, readOnlyRootFilesystem: true }
          ports:
            - { name: https, containerPort: 8443 }
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          resources:
            requests: { cpu: "2", memory: 2Gi, ephemeral-storage: 10Gi }
            limits: { cpu: "2", memory: 2Gi, ephemeral-storage: 10Gi }
          # /healthz also fails for what no restart mends, such as a drain, so it only steers traffic.
          readinessProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 2, failureThreshold: 2 }
          startupProbe: { httpGet: { path: /metrics, port: admin }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /metrics, port: admin }, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4 }
          # Visitors still arrive until every node has dropped this pod from the Service.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          volumeMounts:
            - { name: config, mountPath: /etc/phoenix, readOnly: true }
            - { name: state, mountPath: /state }
      volumes:
        - { name: config, secret: { secretName: edge } }
        - { name: state, emptyDir: { sizeLimit: 9Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: edge }
spec:
  type: LoadBalancer
  # Keeps the visitor's address.
  externalTrafficPolicy: Local
  selector: { app: edge }
  ports:
    - { name: https, port: 443, targetPort: https }
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: edge }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: edge } }
