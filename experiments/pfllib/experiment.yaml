# PFLlib's Fashion-MNIST row at Dirichlet(0.1), for as many rounds as two cores take in two hours.
rounds: 60
data: {source: "setting:clients"}
partition: {test_fraction: 0.25}
model: {name: "setting:cnn"}
local: {epochs: 1, batch_size: 10, lr: 0.005}
evaluation: {every: 2}
sweep:
  arms:
    FedRep: {algorithm.name: fedrep, algorithm.head_passes: 1, model.personal: head.*}
    AuxMOM: {algorithm.name: auxmom, model.personal: head.*}
    AuxMOM with its own step: {algorithm.name: auxmom, model.personal: head.*, local.lr: auto}
    FedProto: {algorithm.name: fedproto}
    FedPer: {algorithm.name: fedavg, model.personal: head.*}
    FedAvg: {algorithm.name: fedavg}
    Local: {algorithm.name: local}
