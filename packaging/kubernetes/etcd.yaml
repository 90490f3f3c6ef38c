# etcd holds only ciphertext and the operator's own records, so it needs no confidential runtime.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: etcd }
spec:
  replicas: 3
  serviceName: etcd
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: etcd } }
  template:
    metadata:
      labels: { app: etcd }
    spec:
      automountServiceAccountToken: false
      # Else the Service's variables, which start with ETCD_, would be read as settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: etcd } }
      containers:
        - name: etcd
          image: etcd
          command:
            - etcd
            - --name=$(NAME)
            - --data-dir=/data/etcd
            - --auto-compaction-retention=1h
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(NAME).etcd:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(NAME).etcd:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd:2380,etcd-1=https://etcd-1.etcd:2380,etcd-2=https://etcd-2.etcd:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --client-cert-auth
            - --trusted-ca-file=/etc/etcd/ca.crt
            - --cert-file=/etc/etcd/tls.crt
            - --key-file=/etc/etcd/tls.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/etc/etcd/ca.crt
            - --peer-cert-file=/etc/etcd/tls.crt
            - --peer-key-file=/etc/etcd/tls.key
          env:
            - { name: NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          ports:
            - { name: client, containerPort: 2379 }
            - { name: peer, containerPort: 2380 }
            - { name: metrics, containerPort: 2381 }
          resources:
            requests: { cpu: 250m, memory: 1Gi }
            limits: { cpu: "1", memory: 1Gi }
          readinessProbe: { httpGet: { path: /health, port: metrics }, periodSeconds: 5, timeoutSeconds: 5 }
          startupProbe: { tcpSocket: { port: peer }, periodSeconds: 5, failureThreshold: 120 }
          livenessProbe: { tcpSocket: { port: peer }, periodSeconds: 30, failureThreshold: 4 }
          volumeMounts:
            - { name: tls, mountPath: /etc/etcd, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        - { name: tls, secret: { secretName: etcd-tls } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: etcd }
spec:
  clusterIP: None
  # The nodes must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: { app: etcd }
  ports:
    - { name: client, port: 2379 }
    - { name: peer, port: 2380 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: etcd }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: etcd } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: etcd }
spec:
  podSelector: { matchLabels: { app: etcd } }
  ingress:
    - from: [{ podSelector: { matchLabels: { app: provisioner } } }]
      ports: [{ port: 2379 }]
    - from: [{ podSelector: { matchLabels: { app: etcd } } }]
      ports: [{ port: 2380 }]
    - ports: [{ port: 2381 }]
