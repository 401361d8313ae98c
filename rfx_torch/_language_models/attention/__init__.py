"""An attention implementation for Hugging Face's transformers, which stays within each packed sequence."""
