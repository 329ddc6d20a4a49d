"""Everything that reaches into Triton's or torch's internals."""
