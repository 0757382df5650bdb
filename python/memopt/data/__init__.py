"""From files of examples to the tensors that the runtime reads."""
