"""Example-level privacy: DP-SGD as a source of gradients, and its Poisson batches.

Each of a client's n examples joins a batch with probability `local.batch_size`/n. Each example's
gradient is clipped, and the sum is noised and divided by the expected batch, which is also what the
costs count. Weight decay and the algorithm's correction are added afterwards. The correction uses
the noised g_i that was sent. AuxMOM's `shared` form and Mime clip each example's ∇h(y) − ∇h(x) as
one vector.

Each example goes through the model as a batch of one, so the model must accept that. A loss that
gives one value for a batch, such as `nn.BCELoss()` or `loss: model`, then gives that example's.
What a client sends is already private, so robust rules and collected channels go with this level.
"""
