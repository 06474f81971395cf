"""Embed texts with sentence-transformers/all-MiniLM-L6-v2, in its ONNX form so that torch is not needed."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
MAX_TOKENS = 256
BATCH_ROWS = 64


def embed(texts: Sequence[str]) -> np.ndarray:
    """Return one unit float32 vector per text: the mean of its token vectors."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    vectors = np.empty((len(texts), WIDTH), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # similar lengths need little padding
    for start in range(0, len(texts), BATCH_ROWS):
        rows = by_length[start : start + BATCH_ROWS]
        encoded = tokenizer.encode_batch([texts[row] for row in rows])
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = model.run(None, inputs)[0]
        vectors[rows] = np.einsum("rtw,rt->rw", tokens, mask.astype(np.float32))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
