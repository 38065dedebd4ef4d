"""Streams a chat's answer with OpenAI's client. docs/generation.md shows how to start the server."""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("handle")
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--max-tokens", type=int, default=100)
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("TORCHLESS_API_KEY", "none"))
messages = [{"role": "user", "content": arguments.question}]
chunks = client.chat.completions.create(
    model=arguments.handle, messages=messages, max_tokens=arguments.max_tokens, temperature=0, stream=True
)
for chunk in chunks:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
