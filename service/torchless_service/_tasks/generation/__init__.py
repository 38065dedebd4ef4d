"""Generating text: from a request, through a template and the decoder, to an answer in OpenAI's form."""
