apiVersion: apps/v1
kind: StatefulSet
metadata: { name: provisioner }
spec:
  replicas: 3
  serviceName: provisioner
  podManagementPolicy: Parallel
  # A new build gets the sites' keys from a living replica, and a ready replica may not have them
  # yet. So delete one pod at a time, by the steps in docs/replicas.md.
  updateStrategy: { type: OnDelete }
  selector: { matchLabels: { app: provisioner } }
  template:
    metadata:
      labels: { app: provisioner }
    spec:
      runtimeClassName: kata-qemu-snp
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: provisioner } }
      containers:
        - name: provisioner
          image: phoenix
          args: [provisioner, /etc/phoenix/provisioner.toml, --state, /state]
          # Root in its own VM, to ask the processor for evidence. Without the runtime class it
          # would be root on the node.
          securityContext: { privileged: true, runAsUser: 0, readOnlyRootFilesystem: true }
          ports:
            - { name: channel, containerPort: 7443 }
            - { name: admin, containerPort: 9090 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "1", memory: 1Gi }
          # /healthz follows etcd, whose outage must not restart every replica.
          readinessProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 5 }
          startupProbe: { httpGet: { path: /, port: admin }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /, port: admin }, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4 }
          volumeMounts:
            - { name: config, mountPath: /etc/phoenix, readOnly: true }
            - { name: etcd, mountPath: /etc/etcd, readOnly: true }
            - { name: state, mountPath: /state }
      volumes:
        - { name: config, secret: { secretName: provisioner } }
        - { name: etcd, secret: { secretName: etcd-tls } }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: provisioner }
spec:
  clusterIP: None
  selector: { app: provisioner }
  ports: [{ name: admin, port: 9090 }]
---
apiVersion: v1
kind: Service
metadata: { name: provisioner-0 }
spec:
  type: LoadBalancer
  selector: { statefulset.kubernetes.io/pod-name: provisioner-0 }
  ports: [{ name: channel, port: 7443 }]
---
apiVersion: v1
kind: Service
metadata: { name: provisioner-1 }
spec:
  type: LoadBalancer
  selector: { statefulset.kubernetes.io/pod-name: provisioner-1 }
  ports: [{ name: channel, port: 7443 }]
---
apiVersion: v1
kind: Service
metadata: { name: provisioner-2 }
spec:
  type: LoadBalancer
  selector: { statefulset.kubernetes.io/pod-name: provisioner-2 }
  ports: [{ name: channel, port: 7443 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: provisioner }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: provisioner } }
