FROM python:3.11.13-slim-bookworm

# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# cpu, or cuda for PyPI's own build.
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /opt/auxfed
COPY constraints.txt .
RUN pip install --constraint constraints.txt torch torchvision \
    $([ "$TORCH" = cuda ] || echo --index-url https://download.pytorch.org/whl/cpu --no-deps)
COPY . .
RUN pip install --constraint constraints.txt '.[jobs]'

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 auxfed && install -d -o auxfed /runs /secrets
USER 1000
