"""The processes of a data-parallel job. MPI joins them, and a lone process never loads it."""
