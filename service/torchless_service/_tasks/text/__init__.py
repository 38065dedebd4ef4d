"""Embedding, reranking and classifying text."""
