# Answers at http://ucan-search-serve-svc.ucan:8000. It follows new releases by itself, so only a change here restarts it.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: ucan-search
spec:
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: Disabled  # the fronts listen on port 8000 themselves, which is several times faster
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: ucan
        route_prefix: null
        import_path: ucan_dist.serve.app:build
        args:  # see docs/serving.md
          output: s3://acme/aligned/
          listen: true
          replicas: 4
          cpus: 2  # one core for HTTP and one to search, so two fronts on each worker, which share its port and cache

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # for Ray's own ports. Port 8000 wants UCAN_TOKEN
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &labels
          labels: {app.kubernetes.io/part-of: ucan, app.kubernetes.io/component: service}
        spec:
          serviceAccountName: ucan-service
          automountServiceAccountToken: false
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: ucan-dist:0.2.0-cpu
              securityContext: &confined
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 5Gi}
                limits: {cpu: "2", memory: 4Gi}
              env: &settings
                - name: UCAN_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ucan-token, key: token}
                - {name: UCAN_CACHE, value: /var/cache/ucan}
                - {name: UCAN_CACHE_GB, value: "40"}
              envFrom: &store
                - secretRef: {name: ucan-service-store, optional: true}
              startupProbe: &starting
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 2
                failureThreshold: 150
              readinessProbe: &healthy
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *healthy
              volumeMounts: &mounts
                - {name: cache, mountPath: /var/cache/ucan}
                - {name: home, mountPath: /home/ray}
                - {name: tmp, mountPath: /tmp}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - {name: cache, emptyDir: {}}
            - {name: home, emptyDir: {}}
            - {name: tmp, emptyDir: {}}
            - {name: shared-memory, emptyDir: {medium: Memory}}  # Ray's object store; it counts toward the memory limit
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            serviceAccountName: ucan-service
            automountServiceAccountToken: false
            securityContext: *user
            containers:
              - name: ray
                image: ucan-dist:0.2.0-cpu
                securityContext: *confined
                resources:
                  requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 50Gi}
                  limits: {cpu: "4", memory: 24Gi}
                env: *settings
                envFrom: *store
                ports:
                  - {name: serve, containerPort: 8000}
                startupProbe: *starting
                readinessProbe:  # a front listens once it has opened a release
                  httpGet: {path: /health, port: 8000}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                livenessProbe: *healthy
                volumeMounts: *mounts
            volumes: *volumes
