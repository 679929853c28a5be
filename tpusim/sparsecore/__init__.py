"""The SparseCores, which look embeddings up beside the TensorCores."""
