"""The fitted models that ship with the library. README.md says how each was measured."""
