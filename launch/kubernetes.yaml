# Trains on two pods of 8 GPUs:  kubectl apply -f launch/kubernetes.yaml
# Set the image, the bucket and a service account that may use it. Besides distembed[s3], the image needs a
# C compiler and Python's headers, with which Triton builds its launchers; `distembed doctor` checks for both.
# For more nodes, change completions, parallelism and --nnodes together.
apiVersion: v1
kind: Service
metadata:
  name: distembed
spec:
  clusterIP: None  # gives each pod a DNS name
  publishNotReadyAddresses: true
  selector:
    job-name: distembed
---
apiVersion: batch/v1
kind: Job
metadata:
  name: distembed
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 30  # when one pod stops all do, and their successors resume from the last checkpoint
  podReplacementPolicy: Failed  # a successor starts only once its pod has finished saving
  podFailurePolicy:
    rules:
      - action: Ignore  # an evicted pod does not count towards the limit
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      subdomain: distembed
      restartPolicy: Never
      serviceAccountName: YOUR_ACCOUNT
      terminationGracePeriodSeconds: 300  # the time to save after SIGTERM
      containers:
        - name: train
          image: YOUR_IMAGE
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=distembed-0.distembed
            - --master-port=29500
            - -m
            - distembed
          args:
            - train
            - criteo
            - data.path=s3://YOUR_BUCKET/criteo-parquet
            - data.stream=true
            - output=s3://YOUR_BUCKET/runs/criteo
            - resume=true
          env:
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT  # or torchrun would kill its ranks after 30 seconds
              value: "290"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # NCCL needs more than the default 64 MB
          emptyDir: {medium: Memory}
