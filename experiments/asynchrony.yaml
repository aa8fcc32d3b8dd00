# Rounds that wait against rounds that don't, on Fashion-MNIST, for four simulated minutes.
# Two hundred clients with two label shards each, of whom every arm keeps thirty at work.
# Their speeds are log-normal, and the slowest is about 60 times as slow as the median.
rounds: 5000
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 200}
local: {steps: 10, batch_size: 32}
system:
  examples_per_second: 2000
  speed_spread: 1.5
  download_mbps: 50
  upload_mbps: 10
  latency_seconds: 0.1
  budget_seconds: 240

# Every arm tries the same twenty settings on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.003, 0.01, 0.03, 0.1, 0.3]
    outer:
      - {optimizer: lookahead, alpha: 0.1}
      - {optimizer: lookahead, alpha: 0.3}
      - {optimizer: lookahead, alpha: 1}
      - {optimizer: nesterov, alpha: 0.5}
  arms:
    FedAvg: {algorithm.name: fedavg, cohort.size: 30}
    AuxMOM: {algorithm.name: auxmom, cohort.size: 30}
    FedAvg, over-selected:
      {algorithm.name: fedavg, cohort.size: 23, cohort.extra: 7, evaluation.every: 5}
    AuxMOM, over-selected:
      {algorithm.name: auxmom, cohort.size: 23, cohort.extra: 7, evaluation.every: 3}
    FedBuff:
      algorithm.name: fedavg
      asynchrony: {concurrency: 30, buffer: 10}
      evaluation.every: 15
    Asynchronous AuxMOM:
      algorithm: {name: auxmom, form: shared}
      asynchrony: {concurrency: 30, buffer: 10}
      evaluation.every: 8
