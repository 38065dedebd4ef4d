"""Readers. Files are untrusted: nothing in them is executed, and every offset is checked before it is used."""
