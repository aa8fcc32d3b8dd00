# Ways to apply AuxMOM's correction under AdamW, on a Llama of 0.14M weights. The last three arms
# divide the same text at random, so that there is no drift to correct.
rounds: 20
data:
  source: text
  path: /usr/share/doc/linux-doc/html/_sources
  args: {length: 64, include: [admin-guide/*, driver-api/*, networking/*, userspace-api/*]}
  test_fraction: 0.004
model: {args: {hidden: 64, layers: 2}}
cohort: {weighting: uniform}
local:
  steps: 20
  batch_size: 8
  optimizer: adamw
  lr: 0.004 # the best for DiLoCo of 0.002, 0.004, 0.008 and 0.016
  state: keep
  betas: [0.9, 0.95]
  weight_decay: 0.1
  no_decay: ["*norm*"]
  clip: 1
  schedule: {kind: cosine, unit: step, warmup: 20}
evaluation: {every: 20, train_examples: 32}

sweep:
  seeds: [0, 1, 2]
  arms:
    Data-parallel: {algorithm.name: data_parallel}
    DiLoCo: {algorithm.name: fedavg}
    DiLoCo with the paper's outer step:
      {algorithm.name: fedavg, outer: {optimizer: nesterov, alpha: 0.7, beta: 0.9}}
    In the gradient: &gradient
      algorithm: {name: auxmom, form: per_client, probe_batch_size: 32}
    Shared: {algorithm: {name: auxmom, form: shared, probe_batch_size: 32}}
    Outside the second moment: {algorithm.name: "forms:FirstMomentOnly"}
    After the preconditioner: {algorithm.name: "forms:Preconditioned"}
    Shrunk: {algorithm.name: "forms:Shrunk"}
    In the moves: {algorithm: {name: auxmom, form: moves}}
    IID data-parallel: {algorithm.name: data_parallel, partition: &iid {kind: iid, clients: 4}}
    IID DiLoCo: {algorithm.name: fedavg, partition: *iid}
    IID in the gradient: {<<: *gradient, partition: *iid}
