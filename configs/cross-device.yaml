# Many small clients, of which a tenth take part in each round. Each holds about two classes.
# Without data.path, torchvision downloads Fashion-MNIST.
rounds: 100
data: {source: fashion_mnist}
partition: {kind: shards, shards_per_client: 2, clients: 200}
cohort: {size: 20}
model: {name: mlp, args: {hidden: [64]}}

# A client comes back too seldom for a stored momentum to be current, and a = 1 stores none.
# These step sizes did best in experiments/cross-device.yaml.
algorithm: {name: auxmom, form: per_client, a: 1}
local: {steps: 10, batch_size: 32, lr: 0.03}
outer: {optimizer: nesterov, alpha: 0.5, beta: 0.9}
evaluation: {every: 5}
