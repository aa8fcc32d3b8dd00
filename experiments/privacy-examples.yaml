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
    FedAvg: {algorithm.name: fedavg}
    AuxMOM: {algorithm.name: auxmom}
  scenarios:
    ε = 0.5: {privacy.epsilon: 0.5}
    ε = 2: {privacy.epsilon: 2}
    ε = 8: {privacy.epsilon: 8}
