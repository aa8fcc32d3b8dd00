# AuxMOM against FedAvg, SCAFFOLD and Mime on Fashion-MNIST.
# Ten clients with two label shards each, all in every round.
rounds: 100
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 10}
cohort: {size: all}
local: {steps: 20, batch_size: 32}
evaluation: {every: 2}
system: {examples_per_second: 2000, download_mbps: 50, upload_mbps: 10, latency_seconds: 0.1}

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
    SCAFFOLD: {algorithm.name: scaffold}
    Mime: {algorithm.name: mime, algorithm.beta: 0.9}
    Mime without momentum: {algorithm.name: mime, algorithm.beta: 0}
    AuxMOM per_client a=0.7: {algorithm.name: auxmom, algorithm.a: 0.7}
    AuxMOM per_client a=1: {algorithm.name: auxmom, algorithm.a: 1}
    AuxMOM shared a=0.3: {algorithm.name: auxmom, algorithm.form: shared, algorithm.a: 0.3}
