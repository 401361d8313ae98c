"""``attention``, in ``op``: the framework's own kernel, within each sequence."""
