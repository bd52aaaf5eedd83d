# Trains on two pods of 8 GPUs:  kubectl apply -f launch/kubernetes.yaml
# Set the image and the claim (ReadWriteMany, for the data and the run). Besides distembed, the image needs a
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
  backoffLimit: 8  # when a rank fails all pods do, and their successors resume from the last checkpoint
  template:
    spec:
      subdomain: distembed
      restartPolicy: Never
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
          args: [train, criteo, data.path=/shared/criteo, output=/shared/runs/criteo, resume=true]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: YOUR_CLAIM}
        - name: shm  # NCCL needs more than the default 64 MB
          emptyDir: {medium: Memory}
