# MuLoCo (Thérien et al., 2025): DiLoCo with Muon on the workers, and updates of two bits a weight.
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
  optimizer: muon
  state: keep
  lr: 0.02
  adamw_factor: 0.2
  betas: [0.9, 0.95]
  weight_decay: 0.1
  no_decay: ["*norm*"]
  clip: 1
  schedule: {kind: cosine, unit: step, warmup: 20}
outer: {optimizer: nesterov, alpha: 0.7, beta: 0.5}
compression:
  update: {kind: quantize, bits: 2, error_feedback: true, feedback_decay: 0.95}
evaluation: {every: 5, train_examples: 64}
