# The baseline for diloco-llama.yaml: the workers' gradients are averaged in every step.
rounds: 20
data:
  source: text
  path: /usr/share/games/fortunes # Debian's fortunes. Each of these topics is a worker's
  args: {include: [computers, cookie, definitions, songs-poems]}
cohort: {weighting: uniform}
algorithm: {name: data_parallel}
local:
  steps: 20
  batch_size: 8
  optimizer: adamw
  state: keep
  lr: 0.002
  betas: [0.9, 0.95]
  weight_decay: 0.1
  no_decay: ["*norm*"]
  clip: 1
  schedule: {kind: cosine, unit: step, warmup: 20}
evaluation: {every: 5, train_examples: 64}
