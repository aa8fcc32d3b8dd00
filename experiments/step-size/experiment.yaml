# `local.lr: auto` against the best of five step sizes, for AuxMOM and for FedAvg.
# The rule's constants were chosen on other tasks than these.
rounds: 80
data: {source: fashion_mnist, validation_fraction: 0.1}
evaluation: {every: 2, train_examples: 256}

# A grid runs on the first seed, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  arms:
    AuxMOM with auto: {local.lr: auto}
    AuxMOM tuned: {local.lr: &grid [0.003, 0.01, 0.03, 0.1, 0.3]}
    FedAvg tuned: {local.lr: *grid, algorithm.name: fedavg}
  scenarios:
    CNN:
      model: {name: "models:cnn"}
      partition: {kind: shards, shards_per_client: 4, clients: 8}
      local.steps: 8
      algorithm.probe_batch_size: 128
      outer: {optimizer: nesterov, alpha: 0.5}
    Transformer:
      model: {name: "models:Transformer"}
      partition: {kind: dirichlet, concentration: 0.3, clients: 8}
      local.steps: 10
      algorithm.probe_batch_size: 128
    Linear:
      model: {name: linear}
      partition: {kind: dirichlet, concentration: 0.2, clients: 24}
      local: {steps: 6, batch_size: 16}
      outer: {optimizer: nesterov, alpha: 0.5}
    IID:
      model: {name: mlp, args: {hidden: [160]}}
      partition: {kind: iid, clients: 60}
      cohort.size: 10
      local: {epochs: 1, batch_size: 50}
    Devices:
      model: {name: mlp, args: {hidden: [80]}}
      partition: {kind: shards, shards_per_client: 3, clients: 500}
      cohort.size: 25
      local: {steps: 5, batch_size: 20}
      outer: {optimizer: nesterov, alpha: 1}
    Silos:
      model: {name: mlp, args: {hidden: [72, 72]}}
      partition: {kind: dirichlet, concentration: 0.1, clients: 6}
      local: {steps: 30, batch_size: 24}
      outer: {optimizer: momentum, alpha: 0.5}
    Unscaled:
      data.normalize: false
      model: {name: "models:tanh"}
      partition: {kind: dirichlet, concentration: 0.2, over: classes, clients: 80}
      cohort.size: 12
      local.steps: 15
