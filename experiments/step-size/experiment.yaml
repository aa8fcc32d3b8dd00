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
      partition: {kind: dirichlet, concentration: 0.3, clients: 8}
      local.steps: 10
      algorithm.probe_batch_size: 128
      local.lr: auto
    CNN, AuxMOM: {<<: *cnn, local.lr: &grid [0.003, 0.01, 0.03, 0.1, 0.3]}
    CNN, FedAvg: {<<: *cnn, local.lr: *grid, algorithm.name: fedavg}

    LSTM, auto: &lstm
      model: {name: "models:RowReader"}
      partition: {kind: shards, shards_per_client: 3, clients: 8}
      local.steps: 10
      algorithm.probe_batch_size: 128
      outer: {optimizer: nesterov, alpha: 0.5}
      local.lr: auto
    LSTM, AuxMOM: {<<: *lstm, local.lr: *grid}
    LSTM, FedAvg: {<<: *lstm, local.lr: *grid, algorithm.name: fedavg}

    Linear, auto: &linear
      model: {name: linear}
      partition: {kind: dirichlet, concentration: 0.1, clients: 100}
      cohort.size: 10
      local.epochs: 1
      local.lr: auto
    Linear, AuxMOM: {<<: *linear, local.lr: *grid}
    Linear, FedAvg: {<<: *linear, local.lr: *grid, algorithm.name: fedavg}

    IID, auto: &iid
      model: {name: mlp, args: {hidden: [128, 128]}}
      partition: {kind: iid, clients: 16}
      local: {steps: 8, batch_size: 64}
      local.lr: auto
    IID, AuxMOM: {<<: *iid, local.lr: *grid}
    IID, FedAvg: {<<: *iid, local.lr: *grid, algorithm.name: fedavg}

    Devices, auto: &devices
      model: {name: mlp, args: {hidden: [100]}}
      partition: {kind: dirichlet, concentration: 0.3, over: classes, clients: 900}
      cohort.size: 40
      local: {epochs: 1, batch_size: 10}
      outer: {optimizer: momentum, alpha: 0.5}
      local.lr: auto
    Devices, AuxMOM: {<<: *devices, local.lr: *grid}
    Devices, FedAvg: {<<: *devices, local.lr: *grid, algorithm.name: fedavg}

    Silos, auto: &silos
      model: {name: mlp, args: {hidden: [96, 48]}}
      partition: {kind: shards, shards_per_client: 2, clients: 5}
      local: {steps: 50, batch_size: 16}
      outer: {optimizer: nesterov, alpha: 0.7}
      local.lr: auto
    Silos, AuxMOM: {<<: *silos, local.lr: *grid}
    Silos, FedAvg: {<<: *silos, local.lr: *grid, algorithm.name: fedavg}

    Unscaled, auto: &unscaled
      data.normalize: false
      model: {name: mlp, args: {hidden: [32, 32, 32]}}
      partition: {kind: dirichlet, concentration: 0.2, clients: 40}
      cohort.size: 12
      local.steps: 15
      local.lr: auto
    Unscaled, AuxMOM: {<<: *unscaled, local.lr: *grid}
    Unscaled, FedAvg: {<<: *unscaled, local.lr: *grid, algorithm.name: fedavg}
