# Runs a sweep on KubeRay: kubectl apply -f rayjob.yaml
# The image has raytrack, your trainer, and your project in /project. The pods need access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  # One command, as what follows a && or a ; would run outside the cluster.
  entrypoint: raytrack sweep sweep.yaml --trainer trl --gpus 8 --grace-seconds 110 --storage s3://bucket/runs
  # If the head is lost, a new cluster runs the same command, which resumes the sweep.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # That of the image.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    # The head runs the sweep's driver and no trial. Keep it off spot machines.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          terminationGracePeriodSeconds: 130
          containers:
            - name: head
              image: &image your-image:1
              workingDir: /project
              env: &env
                # A pod that is told to end gives its trials this long to save.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 130
            containers:
              - name: worker
                image: *image
                workingDir: /project
                env: *env
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
