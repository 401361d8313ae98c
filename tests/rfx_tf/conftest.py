def pytest_ignore_collect(collection_path, config):
    """A run that deselects TensorFlow's tests does not import it."""
    return collection_path.name == "test_hooks.py" and "not tf" in config.option.markexpr or None
