# Logistic regression with a ridge, which is strongly convex: Theorems 2 and 5.
rounds: 4
dtype: float64
data: {source: "problems:logistic", test_fraction: 0}
partition: {kind: iid, clients: 1}
model: {name: linear, args: {bias: false}}
loss: cross_entropy
algorithm: {name: fedavg}
local: {steps: 10, batch_size: 4, lr: 0.6, weight_decay: 0.5}
outer: {alpha: 0.5}
execution: {engine: loop}

stability:
  examples: 100
  replacements: 200
  vary:
    outer.alpha: [0.125, 0.25, 0.5, 1]
    local.steps: [5, 10, 20]
    local.batch_size: [1, 4, 16]
    stability.examples: [50, 100, 400]
