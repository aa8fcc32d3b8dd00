FROM python:3.11.13-slim-bookworm

# cpu, or cuda for PyPI's own build.
ARG TORCH=cpu

# KubeRay's probes call wget. On a GPU, torch sends some products to Triton, which compiles C.
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    $([ "$TORCH" != cuda ] || echo gcc libc6-dev) && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# GKE mounts the node's driver here, and leaves it to the image to look there.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /opt/auxfed
COPY constraints.txt .
RUN pip install --constraint constraints.txt torch torchvision \
    $([ "$TORCH" = cuda ] || echo --index-url https://download.pytorch.org/whl/cpu --no-deps)
COPY . .
RUN pip install --constraint constraints.txt '.[jobs]'

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 auxfed && install -d -o auxfed /runs /secrets
USER 1000
