"""The code that runs a model: it allocates, launches kernels and takes branches."""
