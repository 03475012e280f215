"""Find, verify and describe a model folder. Nothing in it is ever imported or written to."""
