apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - name: ucan-dist
    newName: registry.example.com/ucan-dist
