"""Reading examples, holding some out, and turning them into the tensors that a model takes."""
