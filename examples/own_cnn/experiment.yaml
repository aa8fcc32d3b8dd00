# auxfed run examples/own_cnn/experiment.yaml
# It takes larger images too: add data.source=fashion_mnist.
rounds: 30
data:
  source: digits
  augment: [{RandomCrop: {size: 8, padding: 1}}]  # for Fashion-MNIST, size is 28
partition: {kind: dirichlet, concentration: 0.5, clients: 10}
cohort: {size: 5}
model: {name: "model:Net", args: {width: 16}}
algorithm: {name: auxmom, a: 1, probe_batch_size: 64}
local: {steps: 5, batch_size: 32, lr: 0.03}
outer: {optimizer: nesterov, alpha: 0.5}
evaluation: {every: 5, metrics: ["model:top_2"]}
