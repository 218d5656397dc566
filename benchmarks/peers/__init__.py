"""Other programs, and stand-ins for them, that the benchmarks time beside ours."""
