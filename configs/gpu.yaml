# ResNet-18 on CIFAR-10, which torchvision downloads. It uses every GPU that it finds.
# It has never run on a GPU, so its step sizes are a cautious guess.
rounds: 1000
data:
  source: cifar10
  augment: [{RandomCrop: {size: 32, padding: 4}}, RandomHorizontalFlip]
partition: {kind: dirichlet, concentration: 0.5, over: classes, clients: 100}
cohort: {size: 16}

# GroupNorm has no statistics for skewed clients to disagree on.
model: {name: resnet18, args: {norm: group, stem: small}}

algorithm: {name: auxmom, a: 1, probe_batch_size: 64}  # a = 1 stores no 45 MB state per client
local: {steps: 10, batch_size: 32, lr: 0.01, weight_decay: 5e-4, schedule: cosine}
outer: {optimizer: nesterov, alpha: 0.5, beta: 0.9}
evaluation: {every: 10}
execution:
  device: cuda
  gpus_per_worker: 0.5  # two workers keep a GPU busy between messages
  engine: batched
  chunk_size: 2         # eight chunks: enough for four GPUs
