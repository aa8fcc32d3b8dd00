# The Fashion-MNIST job of NIID-Bench (Li et al., 2022), as Flower's reproduction runs it.
seed: 0
rounds: 50
data: {source: fashion_mnist, normalize: false}
partition: {kind: dirichlet, concentration: 0.5, clients: 10}
model: {name: lenet}
algorithm: {name: fedavg}
local: {epochs: 10, batch_size: 64, lr: 0.01, momentum: 0.9, weight_decay: 1e-5}
