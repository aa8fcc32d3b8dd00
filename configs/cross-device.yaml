# Many small clients, of which a tenth take part in each round. Each holds about two classes.
# Without data.path, torchvision downloads Fashion-MNIST.
rounds: 100
data: {source: fashion_mnist}
partition: {kind: shards, shards_per_client: 2, clients: 200}
cohort: {size: 20}
model: {name: mlp, args: {hidden: [64]}}

# A client comes back too seldom for a stored momentum to be current, so store none.
algorithm: {name: auxmom, form: shared, a: 0.3}
local: {steps: 10, batch_size: 32, lr: 0.01}
outer: {optimizer: nesterov, alpha: 0.5, beta: 0.9}
evaluation: {every: 5}
