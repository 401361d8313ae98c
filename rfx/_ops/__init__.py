"""The ops, one file for each family. Each is a recipe, a call of an engine, and a result."""
