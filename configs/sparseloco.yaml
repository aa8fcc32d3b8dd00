# SparseLoCo (Sarfi et al., 2025): each worker sends 3% of every 64 × 64 block in two bits, and what
# it leaves out takes the place of the outer momentum. Each weight's mean is over all the workers.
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
compression:
  update: {kind: block_topk, fraction: 0.03, bits: 2, error_feedback: true, feedback_decay: 0.95}
evaluation: {every: 5, train_examples: 64}
