"""The facade, which takes a typed request: compile, admit, score, answer."""
