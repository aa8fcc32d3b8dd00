# docker compose -f compose.yaml -f compose.gpu.yaml up. It needs the NVIDIA Container Toolkit.
name: auxfed-gpu  # volumes of its own, since a run on CPUs can't go on exactly on GPUs

x-cuda: &cuda
  image: auxfed:0.2.0-cuda

x-coordinator: &coordinator
  <<: *cuda
  environment:
    OVERRIDES: execution.device=cuda execution.gpus_per_worker=0.33 execution.chunk_size=32

services:
  secrets:
    <<: *cuda
    build:
      args: {TORCH: cuda}
  head: *cuda
  # Compose would give every replica the same GPU, so one worker has them all. Its name stops --scale.
  worker:
    <<: *cuda
    container_name: auxfed-gpu-worker
    command: ray start --block --address=head:6379 --num-cpus=24 --object-store-memory=500000000
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  auxmom: *coordinator
  fedavg: *coordinator
  private: *coordinator
