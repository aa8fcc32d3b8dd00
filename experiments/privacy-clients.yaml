# Accuracy against client-level ε on Fashion-MNIST.
# A thousand clients with two label shards each, about a hundred in a round.
rounds: 50
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 1000}
cohort: {size: 100}
local: {steps: 5, batch_size: 16}
evaluation: {every: 2}

# Every arm tries twelve settings on the first seed, and its best on all ten.
sweep:
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  tuning_seeds: 1
  grid:
    local.lr: [0.01, 0.03, 0.1, 0.3]
    privacy.clip: [0.1, 0.3, 1]
  arms:
    FedAvg: {algorithm.name: fedavg}
    AuxMOM: {algorithm.name: auxmom}
  scenarios:
    ε = 1: {privacy.epsilon: 1}
    ε = 4: {privacy.epsilon: 4}
    ε = 16: {privacy.epsilon: 16}
