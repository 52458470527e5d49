# Nothing gets in but what is listed here. The way out is open, since only you know where your store is.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ucan-closed
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: ucan}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ucan-pipeline
spec:
  podSelector:
    matchLabels: &pipeline {app.kubernetes.io/part-of: ucan, app.kubernetes.io/component: pipeline}
  policyTypes: [Ingress]
  ingress:
    - from:  # Ray picks many of its ports at random
        - podSelector: {matchLabels: *pipeline}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ucan-service
spec:
  podSelector:
    matchLabels: &service {app.kubernetes.io/part-of: ucan, app.kubernetes.io/component: service}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: *service}
    - from:
        - namespaceSelector:
            matchLabels: {ucan-client: "true"}
      ports: [{port: 8000}]
---
# KubeRay follows a job and deploys the service through the dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ucan-operator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: ucan, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
