# Accuracy against bytes on Fashion-MNIST.
# Ten clients with two label shards each, all in every round.
rounds: 100
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 10}
cohort: {size: all}
local: {steps: 20, batch_size: 32}
evaluation: {every: 2}

# Every arm tries the same fifteen settings on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.003, 0.01, 0.03, 0.1, 0.3]
    outer:
      - {optimizer: lookahead, alpha: 1}
      - {optimizer: nesterov, alpha: 0.5}
      - {optimizer: nesterov, alpha: 1}
  arms:
    FedAvg: {algorithm.name: fedavg}
    AuxMOM: {algorithm.name: auxmom}
    AuxMOM with a 4-bit probe:
      algorithm.name: auxmom
      compression.probe: &eden {kind: eden, bits: 4}
    FedAvg all in 4 bits:
      algorithm.name: fedavg
      compression: {update: *eden, broadcast: *eden}
    AuxMOM all in 4 bits:
      algorithm.name: auxmom
      compression: {update: *eden, probe: *eden, broadcast: *eden}
