"""``apply``, in ``op``: a user's function on raw arrays, which sees no padding."""
