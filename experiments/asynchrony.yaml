# Rounds that wait against rounds that don't, on Fashion-MNIST with heavy-tailed speeds.
# Two hundred clients with two label shards each. Every arm uses 20 updates in a round.
