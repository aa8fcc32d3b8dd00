# AuxMOM's forms under a local Adam where clients do drift: Fashion-MNIST, divided by Dirichlet(0.1).
rounds: 15
data: {source: fashion_mnist, validation_fraction: 0.1}
partition: {kind: dirichlet, concentration: 0.1, clients: 10}
local: {steps: 50, optimizer: adam}
evaluation: {every: 15}

sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid: {local.lr: [0.0001, 0.0003, 0.001, 0.003]}
  arms:
    FedAvg: {algorithm.name: fedavg}
    per_client: {algorithm: {name: auxmom, form: per_client}}
    shared: {algorithm: {name: auxmom, form: shared}}
    moves: {algorithm: {name: auxmom, form: moves}}
