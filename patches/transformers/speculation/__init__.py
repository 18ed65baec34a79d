"""Speculative decoding: a drafter guesses the next few tokens of each row, and one step of the model checks them."""
