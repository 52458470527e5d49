apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ucan
resources:
  - ../../jobs
  - namespace.yaml
  - accounts.yaml
  - network-policies.yaml
  - rayjob.yaml
  - schedule.yaml
  - rayservice.yaml
