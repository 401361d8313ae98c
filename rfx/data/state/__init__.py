"""Where a pipeline stands, and how that is saved, pickled and read back from every release."""
