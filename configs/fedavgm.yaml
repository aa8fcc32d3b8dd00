# FedAvgM (Hsu, Qi and Brown, 2019): FedAvg with momentum on the coordinator.
# The paper writes the heavy-ball update used here, and runs Nesterov's: outer.optimizer=nesterov.
rounds: 100
data: {source: fashion_mnist}
partition: {kind: dirichlet, concentration: 0.5, clients: 100}
cohort: {size: 10}
model: {name: mlp, args: {hidden: [64]}}
evaluation: {every: 5}
algorithm: {name: fedavg}
local: {epochs: 1, batch_size: 64, lr: 0.01}
outer: {optimizer: momentum, alpha: 1, beta: 0.9}
