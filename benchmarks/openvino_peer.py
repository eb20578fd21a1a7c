"""OpenVINO in throughput mode, as a peer. Install it with `pip install --no-deps openvino`."""

import sys
from functools import partial
from itertools import batched

import numpy as np
import torch
from PIL import Image


def build_candidates(model, transform):
    """Return a function from files to embeddings for each setting that may be the fastest."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub, which sends nothing.
    import openvino

    example, dynamic_shapes = torch.zeros(2, 3, 224, 224), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic_shapes)
    converted, candidates = openvino.convert_model(program), {}
    core_count = torch.get_num_threads()
    for batch_size, stream_count in ((1, "AUTO"), (1, core_count), (4, core_count)):
        config = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_NUM_THREADS": core_count}
        if stream_count != "AUTO":
            config["NUM_STREAMS"] = stream_count
        converted.reshape([batch_size, *example.shape[1:]])
        queue = openvino.AsyncInferQueue(openvino.compile_model(converted, "CPU", config))
        version = openvino.__version__.partition("-")[0]
        name = f"{version}, batch {batch_size}, streams {stream_count}"
        candidates[name] = partial(_embed_images, queue, transform, batch_size)
    return candidates


def _embed_images(queue, transform, batch_size, files):
    """Decode the next batch while the streams run. `batch_size` must divide `len(files)`."""
    outputs = {}
    queue.set_callback(
        lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()})
    )
    for index, batch in enumerate(batched(files, batch_size)):
        pixels = torch.stack([transform(Image.open(file).convert("RGB")) for file in batch])
        queue.start_async(pixels.numpy(), index)
    queue.wait_all()
    return torch.from_numpy(np.concatenate([outputs[index] for index in sorted(outputs)]))
