"""How the time of `quantize`'s whole search grows with the layers: python benches/one_thread.py benches.search_time

The models are chains of residual blocks with random weights. Each one's tolerance is a third of its fastest plan's
loss, so that all must move layers back.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import roofline
from tests.models import model

WIDTH, SIDE, SAMPLES = 64, 16, 60


def chain(blocks):
    random, weights, body = np.random.default_rng(0), {}, []
    for index in range(blocks):
        for name, size in ((f"u{index}", 1 / 17), (f"v{index}", 1 / 24 / blocks)):
            weights[name] = np.float32(random.standard_normal((WIDTH, WIDTH, 3, 3)) * size)
        body.append(
            f"a{index} = Conv<pads=[1,1,1,1]>(t{index}, u{index}) b{index} = Relu(a{index}) "
            f"c{index} = Conv<pads=[1,1,1,1]>(b{index}, v{index}) d{index} = Add(c{index}, t{index}) "
            f"t{index + 1} = Relu(d{index})"
        )
    shape = f"float[batch,{WIDTH},{SIDE},{SIDE}]"
    return model(f"({shape} t0) => ({shape} t{blocks})", " ".join(body), **weights)


def main():
    samples = np.random.default_rng(1).standard_normal((SAMPLES, WIDTH, SIDE, SIDE), np.float32)
    options = {"samples": samples, "hw": "orin", "batch": 256, "task": "tensors"}
    with tempfile.TemporaryDirectory() as folder:
        for blocks in (10, 100):
            proto, output = chain(blocks), Path(folder, "out.onnx")
            whole = roofline.quantize(proto, output, tolerance=1, **options).accuracy.loss
            started = time.process_time()
            result = roofline.quantize(proto, output, tolerance=whole / 3, **options)
            print(
                f"{2 * blocks} convolutions: {time.process_time() - started:.1f} CPU s, "
                f"{len(result.tradeoffs)} plans run, {len(result.moved_back)} layers moved back",
                flush=True,
            )


if __name__ == "__main__":
    main()
