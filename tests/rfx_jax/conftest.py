def pytest_ignore_collect(collection_path, config):
    """A run that deselects JAX's tests does not import it."""
    return "not jax" in config.option.markexpr or None
