# DiLoCo (Douillard et al., 2023): AdamW on each worker, which keeps its state, and outer Nesterov.
# This trains a perceptron on images. diloco-llama.yaml trains a language model.
rounds: 30
data: {source: fashion_mnist}
partition: {kind: iid, clients: 8}
model: {name: mlp, args: {hidden: [64]}}
algorithm: {name: fedavg}
local:
  optimizer: adamw
  state: keep
  steps: 50
  batch_size: 64
  lr: 1e-3
  weight_decay: 0.1
  schedule: {kind: cosine, warmup: 2}
outer: {optimizer: nesterov, alpha: 0.7, beta: 0.9}
