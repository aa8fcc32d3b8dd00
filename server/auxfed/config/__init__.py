"""The experiment file: its keys, and how it is read.

An experiment is YAML, and every key has a default. An unknown key or a senseless value ends the
command with status 2 and a message that names it, before any worker starts. Without a file, a
command uses the defaults.

Any key can be set on the command line as `key.path=value`, where the value is read as YAML. Paths
and `module:function` references in a file start from the file's folder, and paths on the command
line start from the current folder. Numbers are read as people mean them, so `1e-3` is a number and
`010` is ten.

A key whose feature was never chosen is refused, such as `helper.noise` without `helper.kind`. Once
you set the key that chooses, to any value, the keys of the other kinds may go unused, so that one
file can serve a comparison. In a sweep it is enough that one arm sets it.

These limits apply:

- The file may have 256 KiB, 20 levels of nesting, and 50,000 values once aliases are expanded.
- A run may have 100,000,000 clients and 10,000 workers, and a sweep 10,000 runs.
- One client may take 10,000,000 steps and 250,000,000 examples in a round.
- Step sizes, and their products with `local.weight_decay` and `algorithm.mu`, must fit in `dtype`.
- Synthetic data, a built-in model, one-hot columns and a LIBSVM file may each take a quarter of the
  memory. That is the least of the machine's, a container's or a batch job's, and what `ulimit -v`
  leaves. A larger `data.memory_gb` raises the limit for the last two.
"""
