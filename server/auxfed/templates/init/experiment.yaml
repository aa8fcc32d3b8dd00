# Run this with `auxfed run experiment.yaml`. Any key can be changed on the command line too:
#     auxfed run experiment.yaml algorithm.name=fedavg local.lr=0.1
seed: 0
rounds: 40

data:
  source: digits          # or mnist, cifar10, csv, npz, image_folder, my_module:my_function, ...
  # path: data.csv        # paths start from this file's folder
  normalize: true

partition:                # see it with `auxfed partition experiment.yaml`
  kind: dirichlet         # or iid, shards, quantity, natural
  concentration: 0.5      # smaller makes the clients' labels differ more
  clients: 10

cohort:
  size: all               # clients in each round

model:
  name: model:make_model  # make_model in model.py; or linear, mlp, lenet, resnet18, ...
  args: {hidden: 64}

algorithm:
  name: auxmom            # or auxmvr, fedavg, fedprox, scaffold, mime, ...
  a: 0.7                  # the weight of the newest ∇f − ∇h in the momentum
  form: per_client        # `shared` stores nothing per client, which suits huge populations

local:
  steps: 10               # K
  batch_size: 32
  lr: 0.05                # η: the first thing to lower if the loss oscillates

outer:
  optimizer: nesterov     # `lookahead` is x ← x + α·Δ
  alpha: 0.5
  beta: 0.9

execution:
  backend: auto           # moves to Ray once that pays. `inline` suits a debugger
