"""`auxfed check`: the engines beside plain PyTorch, on the device at hand.

It needs neither Ray nor data. It prints a row for each job, and exits with 1 if a check fails.

- The errors of `loop`, of `batched` and, on a CPU, of the kernels are the distance from a plain
  PyTorch loop's weights, as a share of how far those moved. They are taken after two rounds in
  float64 without dropout, and must be below 1e-7.
- The times are those of a median round in float32, on one worker with one thread. The bare loop
  trains a client at a time, with its data on the device.
- The operations batched are the share of the model's operations that one call takes for all of a
  chunk's clients.
"""
