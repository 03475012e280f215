"""Fev's forward pass, as a pure function of token ids, positions and a padding mask.

It imports torch and kernel libraries, and nothing else. Start reading at `model.py`.
"""
