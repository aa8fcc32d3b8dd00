# Ten institutions that each hold about two classes, and all take part in every round.
# Without data.path, torchvision downloads Fashion-MNIST.
rounds: 100
data: {source: fashion_mnist}
partition: {kind: shards, shards_per_client: 2, clients: 10}
model: {name: mlp, args: {hidden: [64]}}

# These settings did best in experiments/cross-silo.yaml.
algorithm: {name: auxmom, form: per_client, a: 1}
local: {steps: 20, batch_size: 32, lr: 0.01}
outer: {optimizer: nesterov, alpha: 1, beta: 0.9}  # outer momentum is where AuxMOM gains most
evaluation: {every: 5}
