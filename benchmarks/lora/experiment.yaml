# The job whose memory benchmarks/frozen.py measures.
rounds: 6
data: {source: "finetune:datasets"}
model: {name: "finetune:model", save: trainable}
loss: model
algorithm: {name: auxmom, a: 1, probe_batch_size: 8}
local: {steps: 4, split_probe: false, batch_size: 4, lr: 0.3}
evaluation: {every: 3, train_examples: 64}
