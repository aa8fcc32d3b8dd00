# Corrections for drift on a ring and in a hierarchy, on Fashion-MNIST.
# Twenty clients with two label shards each, all in every round.
rounds: 100
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 20}
local: {steps: 10, batch_size: 32}
evaluation: {every: 5}

# Every arm tries three step sizes on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.01, 0.03, 0.1]
  arms:
    star, FedAvg: {algorithm.name: fedavg}
    ring, FedAvg: &ring {algorithm.name: fedavg, topology: ring}
    ring, top 10%: {<<: *ring, compression.update: {kind: topk, fraction: 0.1}}
    ring, gradient tracking: {<<: *ring, algorithm.name: gradient_tracking}
    ring, AuxMOM: {<<: *ring, algorithm.name: auxmom}
    hierarchy, FedAvg: &tiers {algorithm.name: fedavg, topology: {kind: hierarchy, groups: 4, every: 5}}
    hierarchy, MTGC: {<<: *tiers, algorithm.name: mtgc}
    hierarchy, AuxMOM: {<<: *tiers, algorithm.name: auxmom}
