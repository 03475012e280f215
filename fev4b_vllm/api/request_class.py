"""The header by which a caller marks its requests as bulk work. The server repeats it in its responses to those."""

CLASS_HEADER = "x-fev-class"
CLASSES = ("interactive", "bulk")
