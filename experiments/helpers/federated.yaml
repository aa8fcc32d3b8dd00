# f is the average of ten clients with two label shards each, and they are the helpers.
rounds: 100
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 10}
algorithm: {a: 0.7, probe_batch_size: 256}
local: {steps: 10, batch_size: 64}
evaluation: {every: 2}
monitor: {report: false}

sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.01, 0.03, 0.1, 0.3]
  arms:
    target_only: {algorithm.name: target_only}
    naive: {algorithm.name: naive}
    AuxMOM per_client: {algorithm.name: auxmom}
    AuxMOM shared: {algorithm.name: auxmom, algorithm.form: shared}
    AuxMVR shared: {algorithm.name: auxmvr, algorithm.form: shared}
