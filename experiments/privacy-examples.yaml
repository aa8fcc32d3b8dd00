# Accuracy against example-level ε on Fashion-MNIST.
# Ten clients with two label shards each, all in every round.
rounds: 40
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 10}
local: {steps: 10, batch_size: 64}
algorithm: {probe_batch_size: 128}
outer: {optimizer: nesterov}
privacy: {level: example, clip: 1, probe_clip: 1}
evaluation: {every: 2}

# Every arm tries the same five step sizes on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.02, 0.05, 0.1, 0.2, 0.5]
  arms:
    FedAvg ε=0.5: {algorithm.name: fedavg, privacy.epsilon: 0.5}
    FedAvg ε=2: {algorithm.name: fedavg, privacy.epsilon: 2}
    FedAvg ε=8: {algorithm.name: fedavg, privacy.epsilon: 8}
    AuxMOM ε=0.5: {algorithm.name: auxmom, privacy.epsilon: 0.5}
    AuxMOM ε=2: {algorithm.name: auxmom, privacy.epsilon: 2}
    AuxMOM ε=8: {algorithm.name: auxmom, privacy.epsilon: 8}
