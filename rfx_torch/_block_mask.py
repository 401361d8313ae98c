from ._language_models import block_mask  # noqa: F401
