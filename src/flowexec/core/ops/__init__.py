"""What an op is: its definition, its shape function, its kernels, and the registry of them."""
