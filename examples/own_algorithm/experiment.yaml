rounds: 40
partition: {kind: dirichlet, concentration: 1, clients: 11}
model: {name: mlp, args: {hidden: [64]}}
algorithm: {name: "robust:ClippedMedian", args: {radius: 0.5, mu: 0.01}}
local: {steps: 10, lr: 0.1}
