"""Running a tensor-parallel artifact: one process for each rank, of which rank 0 has the engine."""
