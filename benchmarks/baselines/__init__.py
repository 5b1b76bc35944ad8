"""What the benchmarks compare with, in Triton. Import each module only where it is wanted, as Triton may be missing."""
