# The first two have no rights in Kubernetes. They are there to be tied to cloud roles: one that writes, one that reads.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ucan-pipeline
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ucan-service
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ucan-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ucan-schedule
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [ucan-retrain, ucan-nightly]
    verbs: [get, list, watch]
  # A server-side apply names what it creates, so even that right is held to one name.
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [ucan-nightly]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ucan-schedule
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ucan-schedule}
subjects:
  - {kind: ServiceAccount, name: ucan-schedule}
