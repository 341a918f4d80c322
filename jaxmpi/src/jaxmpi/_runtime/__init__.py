"""What jaxmpi stands on: JAX's internals, MPI and the C++ library."""
