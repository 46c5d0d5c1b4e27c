"""What is kept between compiles: artifacts and kernels, under one digest of the compiler."""
