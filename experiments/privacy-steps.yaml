# privacy-clients.yaml with eight times the local steps, where a correction for drift may count.
rounds: 50
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 1000}
cohort: {size: 100}
local: {steps: 40, batch_size: 16}
evaluation: {every: 2}

# Every arm tries nine settings on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.01, 0.03, 0.1]
    privacy.clip: [0.3, 0.6, 1]
  arms:
    FedAvg: {algorithm.name: fedavg}
    AuxMOM: {algorithm.name: auxmom}
  scenarios:
    ε = 1: {privacy.epsilon: 1}
    ε = 4: {privacy.epsilon: 4}
    ε = 16: {privacy.epsilon: 16}
