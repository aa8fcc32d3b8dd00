# Correlated against independent noise, in a long run with a small cohort.
# A thousand clients with two label shards each, about ten in a round.
rounds: 500
data: {source: fashion_mnist, validation_fraction: 0.1}
model: {name: mlp, args: {hidden: [64]}}
partition: {kind: shards, shards_per_client: 2, clients: 1000}
cohort: {size: 10}
algorithm: {name: fedavg}
local: {steps: 5, batch_size: 16}
privacy: {clip: 0.1, epsilon: 4}
evaluation: {every: 10}

# Every arm tries six settings on the first seed, for each number of bands, and its best on all three.
sweep:
  seeds: [0, 1, 2]
  tuning_seeds: 1
  grid:
    local.lr: [0.01, 0.1]
    privacy.clip: [0.03, 0.1, 0.3]
  arms:
    Independent:
    Banded: {privacy.noise: banded, privacy.bands: [16, 64]}
    BLT: {privacy.noise: blt, privacy.separation: 100}
  scenarios:
    ε = 4: {privacy.epsilon: 4}
    ε = 16: {privacy.epsilon: 16}
