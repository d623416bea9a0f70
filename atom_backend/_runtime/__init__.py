"""What every operation shares: devices, argument checks, and building and launching kernels."""
