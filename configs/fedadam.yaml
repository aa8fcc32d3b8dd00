# FedAdam (Reddi et al., 2021), which has no bias correction. For FedYogi set outer.optimizer=yogi,
# and for FedAdagrad outer.optimizer=adagrad outer.beta=0.
# Clients are weighted by their examples, as in the paper's experiments and not in its analysis.
rounds: 100
data: {source: fashion_mnist}
partition: {kind: dirichlet, concentration: 0.5, clients: 100}
cohort: {size: 10}
model: {name: mlp, args: {hidden: [64]}}
evaluation: {every: 5}
algorithm: {name: fedavg}
local: {epochs: 1, batch_size: 32, lr: 0.03}
outer: {optimizer: adam, alpha: 0.01, beta: 0.9, beta2: 0.99, tau: 1e-3}
