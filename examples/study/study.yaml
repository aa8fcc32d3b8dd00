# A new method against three baselines, in two scenarios, on the built-in digits.
rounds: 60
data: {validation_fraction: 0.2}
partition: {clients: 12}
model: {name: mlp, args: {hidden: [64]}}
local: {steps: 10, batch_size: 16}
evaluation: {every: 2}

# In each scenario, every arm tries six settings on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  arms:
    Wary (ours):
      algorithm.name: method:Wary
      algorithm.args.temperature: [0.3, 1]
      local.lr: [0.1, 0.3, 1]
    FedAvg: {algorithm.name: fedavg, local.lr: &rates [0.01, 0.03, 0.1, 0.3, 0.6, 1]}
    FedProx: {algorithm.name: fedprox, algorithm.mu: [0.1, 1], local.lr: [0.1, 0.3, 1]}
    AuxMOM: {algorithm.name: auxmom, local.lr: *rates}
  scenarios:
    Label skew: {partition.kind: dirichlet, partition.concentration: 0.1}
    Noisy clients: {partition.kind: iid, partition.shift.label_noise: [0, 0.8]}
