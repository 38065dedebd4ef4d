"""sentence-transformers behind FastAPI, as a user would write it: HOST PORT MODEL."""

import base64
import sys
import threading

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

host, port, name = sys.argv[1:]
model = SentenceTransformer(name, device="cpu")
lock = threading.Lock()  # the tokenizer is not thread-safe, and one call already uses every CPU
app = FastAPI()


class Request(BaseModel):
    input: list[str]


@app.get("/v2/health/ready")
def ready() -> dict:
    return {}


@app.post("/v1/embeddings")
def embed(request: Request) -> dict:
    with lock:
        vectors = model.encode(request.input)
    return {"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()} for vector in vectors]}


uvicorn.run(app, host=host, port=int(port), log_level="error")
