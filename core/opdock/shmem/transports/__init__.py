"""Move bytes to other PEs: through shared memory on one host, and through MPI across hosts."""
