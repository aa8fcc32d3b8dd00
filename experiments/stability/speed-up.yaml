# Corollary 4's linear speed-up: twice the batch, twice the step, half the steps.
rounds: 4
dtype: float64
data: {source: "problems:least_squares", test_fraction: 0}
partition: {kind: iid, clients: 1}
model: {name: linear, args: {bias: false}}
loss: mse
algorithm: {name: fedavg}
local: {steps: 10, batch_size: 4, lr: 0.02}
outer: {alpha: 0.5}
execution: {engine: loop}

stability:
  examples: 4000
  replacements: 24
  rule: corollary_4  # sets local.lr and rounds
  vary:
    local.batch_size: [1, 2, 4, 8]
