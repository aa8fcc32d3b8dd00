"""What an algorithm is, and all that it is given. The protocol may gain hooks and fields.

**Shapes.** Weights are flat vectors. The global model x has the P shared weights. A whole model is
N wide, with any personal weights after the shared ones. Most hooks that run on clients see C
clients at once, with one in each row. p_i is a client's weight among those who answer, and q_i its
weight in the population.

**Bytes and gradients are measured.** A client is billed for each tensor that it is sent, once in a
round however many exchanges carry that same object unchanged. It is also billed for each row that
it sends, at its compressed size. Names and keys are free. Of what the coordinator sends, only a
value that goes to all clients is compressed. Gradients and forward passes are counted as auxfed
takes them, and within a descent `batch.outputs` counts as part of the step.

**Random numbers.** The global generators are seeded before each hook, so its draws are fresh in
each round and the same on any backend, engine and chunks, and after a resume. To that end, a client
hook that draws from them or from `context.generator` is run again with one client at a time.
Drawing from `clients.generators` keeps the speed of a whole chunk. Under client-level privacy, your
client hooks always see one client at a time, so that none can mix the rows of two.
`execution.hooks: by_chunk` turns both precautions off.

**What is refused.** Each of these mistakes exits with status 2 or raises `InputError`, and the
message names the hook:

- A result of the wrong shape, an undeclared channel, or a value that isn't a tensor. A scalar isn't
  broadcast, and a number must be sent as `torch.tensor(n)`.
- A name that is close to a hook's or an attribute's, such as `aggregrate`, unless the class's own
  code reads it. This holds for compressors, rules and attacks too.
- A hook that would never run: `aggregate` beside a `round` that never calls it, `probe_at` without
  a `probe`, or `keeps_own_model` with nothing to train that model.
- Writing to x. The coordinator's hooks get copies of the state and the clients' hooks get copies of
  the message, and they may change those.
- A result that depends on what a hook left on `self`. Once a hook other than `start` has changed an
  attribute, a module or a helper object, it runs a second time and the results must be equal, so a
  log or a cache only costs time. No client hook may read what the coordinator changed there.
- State that a checkpoint can't hold: a sparse or complex128 tensor, or a key that isn't a string, a
  number or a tuple of those.
- A built-in key such as `algorithm.mu` beside your own parameter of that name. Give yours its value
  in `algorithm.args`.
"""
