# The demo's task again, with private and compressed updates, and rounds that don't wait.
rounds: 3000
data: {source: synthetic, args: {alpha: 0.5, beta: 0.5, clients: 100, examples: 300}}
model: {name: mlp, args: {hidden: [64]}}
algorithm: {name: fedavg}
local: {steps: 20, batch_size: 20, lr: 0.01}
asynchrony: {concurrency: 40, buffer: 20}
system: {examples_per_second: 2000}
privacy: {level: example, clip: 1, noise_multiplier: 1}
compression: {update: {kind: qsgd, bits: 4}}
evaluation: {every: 5, metrics: ["scores:confidence"]}
execution: {chunk_size: 8, cluster_share: 0.34}
