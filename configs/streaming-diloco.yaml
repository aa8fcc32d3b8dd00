# Streaming DiLoCo (Douillard et al., 2025): a quarter of the layers travels after every five steps,
# while the workers take two more.
rounds: 20
data:
  source: text
  path: /usr/share/games/fortunes # Debian's fortunes. Each of these topics is a worker's
  args: {include: [computers, cookie, definitions, songs-poems]}
cohort: {weighting: uniform}
algorithm: {name: fedavg}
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
outer: {optimizer: nesterov, alpha: 0.7, beta: 0.5}
sync: {fragments: 4, overlap_steps: 2, mix: 0.5}
evaluation: {every: 5, train_examples: 64}
