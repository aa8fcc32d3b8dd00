# AuxMOM on scikit-learn's digits, split unevenly over ten clients. Nothing is downloaded.
seed: 0
rounds: 40
data: {source: digits}
partition: {kind: dirichlet, concentration: 0.5, clients: 10}
model: {name: mlp, args: {hidden: [64]}}
algorithm: {name: auxmom, a: 0.7}
local: {steps: 10, batch_size: 32, lr: 0.05}
outer: {optimizer: nesterov, alpha: 0.5, beta: 0.9}
execution: {backend: ray}
