"""The ways in which bytes reach another PE: shared memory on one host, and MPI across hosts."""
