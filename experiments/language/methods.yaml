# DiLoCo and its family against data-parallel training, on a Llama of 0.9M weights that reads bytes.
# Each of four workers has one part of the Linux documentation, from Debian's linux-doc package.
rounds: 20
data:
  source: text
  path: /usr/share/doc/linux-doc/html/_sources
  args: {include: [admin-guide/*, driver-api/*, networking/*, userspace-api/*]}
  test_fraction: 0.005
  validation_fraction: 0.0025
cohort: {weighting: uniform}
algorithm: {name: fedavg}
local:
  steps: 20
  batch_size: 8
  optimizer: adamw
  state: keep
  betas: [0.9, 0.95]
  weight_decay: 0.1
  no_decay: ["*norm*"]
  clip: 1
  schedule: {kind: cosine, unit: step, warmup: 20}
evaluation: {every: 4, train_examples: 32}
system: {examples_per_second: 80, download_mbps: 100, upload_mbps: 100, speed_spread: 0, link_spread: 0}

# Every arm tries four settings on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  arms:
    Data-parallel: {algorithm.name: data_parallel, local.lr: [0.001, 0.002, 0.004, 0.008]}
    DiLoCo: &diloco
      local.lr: [0.001, 0.002]
      outer: [{optimizer: lookahead}, {optimizer: nesterov, alpha: 0.7, beta: 0.5}]
    Streaming DiLoCo: {<<: *diloco, sync: {fragments: 4, overlap_steps: 2, mix: 0.5}}
    MuLoCo:
      <<: *diloco
      local.optimizer: muon
      local.lr: [0.01, 0.02]
      local.adamw_factor: 0.2
      compression.update: {kind: quantize, bits: 2, error_feedback: true, feedback_decay: 0.95}
    AuxMOM: {<<: *diloco, algorithm.name: auxmom}
