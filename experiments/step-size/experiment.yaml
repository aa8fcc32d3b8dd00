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
    CNN, auto: &cnn
      model: {name: "models:cnn"}
      partition: {kind: shards, shards_per_client: 4, clients: 8}
      local.steps: 8
      algorithm.probe_batch_size: 128
      outer: {optimizer: nesterov, alpha: 0.5}
      local.lr: auto
    CNN, AuxMOM: {<<: *cnn, local.lr: &grid [0.003, 0.01, 0.03, 0.1, 0.3]}
    CNN, FedAvg: {<<: *cnn, local.lr: *grid, algorithm.name: fedavg}

    Transformer, auto: &transformer
      model: {name: "models:Transformer"}
      partition: {kind: dirichlet, concentration: 0.3, clients: 8}
      local.steps: 10
      algorithm.probe_batch_size: 128
      local.lr: auto
    Transformer, AuxMOM: {<<: *transformer, local.lr: *grid}
    Transformer, FedAvg: {<<: *transformer, local.lr: *grid, algorithm.name: fedavg}

    Linear, auto: &linear
      model: {name: linear}
      partition: {kind: dirichlet, concentration: 0.2, clients: 24}
      local: {steps: 6, batch_size: 16}
      outer: {optimizer: nesterov, alpha: 0.5}
      local.lr: auto
    Linear, AuxMOM: {<<: *linear, local.lr: *grid}
    Linear, FedAvg: {<<: *linear, local.lr: *grid, algorithm.name: fedavg}

    IID, auto: &iid
      model: {name: mlp, args: {hidden: [160]}}
      partition: {kind: iid, clients: 60}
      cohort.size: 10
      local: {epochs: 1, batch_size: 50}
      local.lr: auto
    IID, AuxMOM: {<<: *iid, local.lr: *grid}
    IID, FedAvg: {<<: *iid, local.lr: *grid, algorithm.name: fedavg}

    Devices, auto: &devices
      model: {name: mlp, args: {hidden: [80]}}
      partition: {kind: shards, shards_per_client: 3, clients: 500}
      cohort.size: 25
      local: {steps: 5, batch_size: 20}
      outer: {optimizer: nesterov, alpha: 1}
      local.lr: auto
    Devices, AuxMOM: {<<: *devices, local.lr: *grid}
    Devices, FedAvg: {<<: *devices, local.lr: *grid, algorithm.name: fedavg}

    Silos, auto: &silos
      model: {name: mlp, args: {hidden: [72, 72]}}
      partition: {kind: dirichlet, concentration: 0.1, clients: 6}
      local: {steps: 30, batch_size: 24}
      outer: {optimizer: momentum, alpha: 0.5}
      local.lr: auto
    Silos, AuxMOM: {<<: *silos, local.lr: *grid}
    Silos, FedAvg: {<<: *silos, local.lr: *grid, algorithm.name: fedavg}

    Unscaled, auto: &unscaled
      data.normalize: false
      model: {name: "models:tanh"}
      partition: {kind: dirichlet, concentration: 0.2, over: classes, clients: 80}
      cohort.size: 12
      local.steps: 15
      local.lr: auto
    Unscaled, AuxMOM: {<<: *unscaled, local.lr: *grid}
    Unscaled, FedAvg: {<<: *unscaled, local.lr: *grid, algorithm.name: fedavg}
