# Long enough to watch, on generated data: a hundred clients, each with a task of its own.
rounds: 3000
data: {source: synthetic, args: {alpha: 0.5, beta: 0.5, clients: 100, examples: 300}}
cohort: {size: 64}
model: {name: mlp, args: {hidden: [64]}}
algorithm: {a: 1}
local: {steps: 20, batch_size: 20, lr: 0.01}
outer: {optimizer: nesterov, alpha: 0.2}
evaluation: {every: 5}
execution:
  chunk_size: 8       # eight chunks a round, so that added workers have something to do
  cluster_share: 0.34 # three runs share the cluster
