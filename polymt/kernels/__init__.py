"""Fast arithmetic: C on CPUs and Triton on GPUs. Each kernel has a plain twin in torch that it must agree with."""
