# pip install transformers && auxfed run examples/text_finetuning/experiment.yaml
rounds: 12
data: {source: "text:datasets"}
partition: {kind: dirichlet, concentration: 0.5, clients: 4}
model: {name: "text:Classifier", args: {trained_layers: 1}}
algorithm: {name: auxmom, a: 1, probe_batch_size: 32}
local: {steps: 4, batch_size: 16, lr: 0.1}
outer: {optimizer: nesterov, alpha: 0.5}
evaluation: {every: 3, train_examples: 128}
