"""Runs a language model for many conversations: token ids in, logits out."""
