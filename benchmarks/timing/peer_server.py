"""What one would write instead: FastAPI around an exported model, with batching. It has no TLS, token or checks.

python -m benchmarks.timing.peer_server PEER MODELS PORT
"""

import json
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image

from benchmarks.timing.peers import PEERS, Engine
from wardround.processes import LOOPBACK

_LARGEST_BATCH = 8


def _answer_in_batches(engine: Engine, waiting: SimpleQueue[tuple[np.ndarray, Future]]) -> None:
    while True:
        batch = [waiting.get()]
        while len(batch) < _LARGEST_BATCH and not waiting.empty():
            batch.append(waiting.get())
        rows = engine(np.stack([pixels for pixels, _ in batch]))
        for (_, result), row in zip(batch, rows, strict=True):
            result.set_result(row)


def main() -> None:
    name, models, port = sys.argv[1:]
    described = json.loads(Path(models, "model.json").read_bytes())
    labels, size = [label["name"] for label in described["labels"]], described["pixels"]["shape"][-2:]
    app, waiting = FastAPI(), SimpleQueue()
    threading.Thread(target=_answer_in_batches, args=(PEERS[name].open(Path(models)), waiting), daemon=True).start()

    @app.post("/predictions")
    def predict(file: UploadFile) -> dict:
        picture = Image.open(file.file).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        result = Future()
        waiting.put((np.ascontiguousarray(np.asarray(picture).transpose(2, 0, 1))[None, None], result))
        ranked = sorted(zip(result.result().tolist(), labels, strict=True), reverse=True)
        return {"classes": [{"label": label, "probability": probability} for probability, label in ranked]}

    uvicorn.run(app, host=LOOPBACK, port=int(port), log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    main()
