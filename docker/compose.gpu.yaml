# docker compose -f compose.yaml -f compose.gpu.yaml up. It needs the NVIDIA Container Toolkit.
name: auxfed-gpu  # volumes of its own, since a run on CPUs can't go on exactly on GPUs

x-cuda: &cuda
  image: auxfed:0.1.0-cuda

x-coordinator: &coordinator
  <<: *cuda
  environment:
    OVERRIDES: execution.device=cuda execution.gpus_per_worker=0.5 execution.chunk_size=32

services:
  secrets:
    <<: *cuda
    build:
      args: {TORCH: cuda}
  head: *cuda
  worker:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
  auxmom: *coordinator
  fedavg: *coordinator
