"""What one would write instead: FastAPI around ViT-B/16 in float32. It has no TLS, token or checks to pay for.

python -m benchmarks.timing.peer_server ENGINE PORT
"""

import io
import os
import sys
import threading
from collections.abc import Callable

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image

from wardround.processes import LOOPBACK

Engine = Callable[[np.ndarray], np.ndarray]


def _model() -> torch.nn.Module:
    """With random weights, which take as long."""
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(num_labels=7)).eval()


def _exported() -> bytes:
    file = io.BytesIO()
    torch.onnx.export(_model(), (torch.zeros(1, 3, 224, 224),), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def with_transformers() -> Engine:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = _model().to(device)
    return torch.inference_mode()(lambda pixels: model(torch.from_numpy(pixels).to(device)).logits.cpu().numpy())


def with_onnxruntime() -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(_exported(), providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"x": pixels})[0]


def with_openvino() -> Engine:
    # OpenVINO reports its own import, unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(_exported()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda pixels: compiled(pixels)[0]


ENGINES = {"transformers": with_transformers, "onnxruntime": with_onnxruntime, "openvino": with_openvino}


def main() -> None:
    app, engine, one_at_a_time = FastAPI(), ENGINES[sys.argv[1]](), threading.Lock()

    @app.post("/predictions")
    def predict(file: UploadFile) -> dict:
        picture = Image.open(file.file).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        pixels = np.ascontiguousarray(np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)
        # Each pass uses every core, so passes that overlap would all be slower.
        with one_at_a_time:
            return {"probabilities": torch.tensor(engine(pixels)[0]).softmax(dim=0).tolist()}

    uvicorn.run(app, host=LOOPBACK, port=int(sys.argv[2]), log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    main()
