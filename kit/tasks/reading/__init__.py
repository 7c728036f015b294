"""The memory controller: read a long text a chunk at a time, keep what matters, and stop early."""
