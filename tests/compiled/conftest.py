_IMPORT_TF = {"test_dataset.py", "test_function.py", "test_tf_checks.py", "test_tf_modes.py"}


def pytest_ignore_collect(collection_path, config):
    """A run that deselects TensorFlow's tests does not import it."""
    return collection_path.name in _IMPORT_TF and "not tf" in config.option.markexpr or None
