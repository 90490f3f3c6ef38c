# docs/packages.md says what to change, and when a container protects anything.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: phoenix
resources: [etcd.yaml, provisioner.yaml, edge.yaml]
images:
  # In place of the tag, give the digest that packaging/oci prints.
  - { name: phoenix, newName: registry.example.net/phoenix, newTag: latest }
  - { name: etcd, newName: registry.example.net/etcd, newTag: v3.5.21 }
secretGenerator:
  - { name: provisioner, files: [provisioner.toml] }
  - { name: edge, files: [edge.toml] }
