# One experiment on GPU workers, under KubeRay 1.6 or later. docs/run-on-a-cluster.md has the steps.
# Remove the job with `kubectl delete rayjob auxfed`. Deleting this whole file deletes the runs too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: auxfed-runs}
spec:
  accessModes: [ReadWriteOnce]  # only the head, where the coordinator runs, mounts it
  resources: {requests: {storage: 50Gi}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: auxfed}
spec:
  # With --resume, a retry on a new cluster goes on from the last checkpoint.
  entrypoint: >-
    auxfed run /opt/auxfed/configs/gpu.yaml --out /runs/gpu --resume execution.address=auto
    monitor.host=0.0.0.0 monitor.metrics_port=9101 monitor.linger_seconds=60
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true  # the run asks for a worker for each chunk of its cohort
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: auxfed-coordinator}
        spec:
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: head
              image: &image auxfed:0.2.0-cuda  # put your registry in front
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: auxfed, containerPort: 9101}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: runs, mountPath: /runs}]
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: auxfed-runs}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: auxfed
  labels: {release: prometheus}  # the label that your Prometheus selects monitors by
spec:
  selector:
    matchLabels: {app: auxfed-coordinator}
  podMetricsEndpoints:
    - {port: auxfed, interval: 15s}
