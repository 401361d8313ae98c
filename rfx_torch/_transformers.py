from ._language_models import transformers_inputs  # noqa: F401
