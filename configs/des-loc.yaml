# DES-LOC (Iacob et al., 2025): local AdamW. The weights are averaged after each round, the first
# moment after every third, and the second after every sixth.
rounds: 20
data:
  source: text
  path: /usr/share/games/fortunes # Debian's fortunes. Each of these topics is a worker's
  args: {include: [computers, cookie, definitions, songs-poems]}
cohort: {weighting: uniform}
algorithm: {name: desloc, periods: [3, 6]}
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
