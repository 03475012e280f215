"""A request to token ids, the positions to read, and the options to score there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    positions: list[int]  # where to read, one a question
    rows: list[list[int]]  # for each position, the rows of the readout that are its options
    adapter: int = 0  # an index into the model's `variants`
