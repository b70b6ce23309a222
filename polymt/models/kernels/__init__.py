"""Fast arithmetic in C and Triton, CUDA graphs, and the choice among them."""
