from ._language_models import assert_packing_safe  # noqa: F401
