# A pod that trains only if its node's GPUs pass the doctor. The image needs torch and distcompat.
#   kubectl apply -f examples/kubernetes-gate.yaml
#   kubectl logs train -c doctor
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  initContainers:
    - name: doctor
      image: &image example.com/train:latest
      # --local, because a training operator may have set RANK and WORLD_SIZE for the whole job.
      # Set the bandwidth somewhat below what a healthy node shows with the same --max-size.
      command: ["distcompat", "doctor", "--local", "--devices=8", "--min-bandwidth=10", "--max-size=16MiB"]
      resources: &gpus
        limits:
          nvidia.com/gpu: 8
      volumeMounts: &mounts
        - name: shm
          mountPath: /dev/shm
  containers:
    - name: train
      image: *image
      command: ["torchrun", "--nproc-per-node=8", "examples/train.py", "--accelerator"]
      env:
        - name: DISTCOMPAT
          value: "1"
      resources: *gpus
      volumeMounts: *mounts
  volumes:
    # NCCL needs more shared memory than a container has by default.
    - name: shm
      emptyDir:
        medium: Memory
