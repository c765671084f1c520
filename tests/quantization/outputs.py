"""Seeded outputs of every kind of model, as a trained one gives them, and a judge of changes to them."""

import numpy as np

from roofline.quantization.judge import Judge
from roofline.quantization.samples import Sample
from roofline.quantization.tasks.recognize import recognize
from roofline.quantization.tasks.task import Examples, Output

IMAGE = {"images": np.zeros((1, 3, 32, 32), np.float32)}
TOKENS = {"input_ids": np.zeros((1, 12), np.int64)}
CLASSES = 5


def objects(random, count=20):
    """Centres and sizes on a 640-pixel image, none overlapping, with scores and classes."""
    cells = random.permutation(25)[:count]
    centres = np.stack([cells % 5, cells // 5], 1) * 128 + 64 + random.uniform(-8, 8, (count, 2))
    boxes = np.hstack([centres, random.uniform(40, 100, (count, 2))])
    return boxes, random.uniform(0.55, 0.98, count), random.integers(CLASSES, size=count)


def corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def anchors(random, objectness):
    """Three anchors see each object, with all but the same score. The rest see the background."""
    boxes, scores, classes = objects(random, 8)
    rows = np.hstack([random.uniform(20, 620, (200, 4)), random.uniform(0, 0.005, (200, CLASSES + objectness))])
    if objectness:
        rows[:, 5:] = random.uniform(0.05, 0.4, (200, CLASSES))
    seeing = random.permutation(200)[:24]
    rows[seeing, :4] = np.repeat(boxes, 3, 0) + random.normal(0, 3, (24, 4))
    scores = np.repeat(scores, 3) + random.normal(0, 0.0003, 24)
    rows[seeing, 4:] = 0.002
    rows[seeing, 4 + objectness + np.repeat(classes, 3)] = 0.99 if objectness else scores
    if objectness:
        rows[seeing, 4] = scores
    return rows


def detr(random, background=True):
    boxes, _, classes = objects(random, 8)
    logits = random.normal(-6, 1, (30, CLASSES + background))
    if background:
        logits[:, -1] = 3
    logits[np.arange(8), classes] = random.uniform(0, 6, 8) + 3 * background
    return {"logits": logits[None], "pred_boxes": np.vstack([boxes / 640, random.uniform(0.1, 0.9, (22, 4))])[None]}


def table(random):
    boxes, scores, classes = objects(random)
    return np.column_stack([corners(boxes), scores, classes])[np.argsort(-scores)]


def lists(random):
    rows = np.vstack([table(random), np.zeros((5, 6))])
    found = {"boxes": rows[None, :, :4], "scores": rows[None, :, 4], "labels": rows[None, :, 5].astype(np.int64)}
    return {"count": np.array([[20]], np.int32), **found}


def yolov6(random):
    return {"y": np.insert(anchors(random, False), 4, 1, 1)[None]}


def levels(random):
    """An output for each stride. The first sees no object."""
    rows = anchors(random, False)
    rows = rows[np.argsort(rows[:, 4:].max(-1))]
    return {"p3": rows[None, :150], "p4": rows[None, 150:190], "p5": rows[None, 190:]}


def three_outputs(random):
    rows = anchors(random, True)[None]
    return {"objectness": rows[..., 4:5], "classes": rows[..., 5:], "boxes": corners(rows[0, :, :4])[None]}


def four_classes(random):
    rows = anchors(random, False)[None]
    return {"scores": rows[..., 4:8], "boxes": rows[..., :4]}


def nms_indices(random):
    rows = anchors(random, False)
    kept, classes = np.nonzero(rows[:, 4:] > 0.5)
    indices = np.column_stack([0 * kept, classes, kept])[: random.integers(20, 25)]
    return {"boxes": corners(rows[:, :4])[None], "scores": rows[:, 4:].T[None], "indices": indices}


def undecoded(random):
    """Offsets and class logits for each cell, of which five hold an object."""
    maps = np.concatenate([random.normal(0, 1, (4, 6400)), random.normal(-9, 1.5, (CLASSES, 6400))])
    maps[4 + random.integers(CLASSES, size=5), random.permutation(6400)[:5]] = random.uniform(0, 3, 5)
    return maps.reshape(1, -1, 80, 80)


def ssd(random):
    logits = random.normal(0, 1, (2000, CLASSES)) + 9 * np.eye(CLASSES)[0]
    logits[random.permutation(2000)[:5], random.integers(1, CLASSES, 5)] = 14
    return {"scores": logits[None], "offsets": random.normal(0, 1, (1, 2000, 4))}


def tag_logits(random):
    """One class that is sure, and two more that hold."""
    logits = random.normal(-6, 1, 20)
    logits[random.permutation(20)[:3]] = (12, *random.uniform(1, 3, 2))
    return logits[None]


def with_argmax(scores):
    return {"y": scores, "label": scores.argmax(-1)}


def class_logits(random, shape, classes):
    logits = random.normal(0, 1.5, (*shape, classes))
    return logits + 6 * np.eye(classes)[random.integers(classes, size=shape)]


def pixel_logits(random):
    """A background, a large object, and one of 1.5% of the pixels."""
    mask = np.zeros((32, 32), int)
    top, left = random.integers(0, 12, 2)
    mask[top : top + 14, left : left + 14], mask[28:, left : left + 4] = 1, 2
    return (8 * np.eye(3)[mask] + random.normal(0, 1.5, (32, 32, 3))).transpose(2, 0, 1)[None]


def probabilities(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


# Each with the task that it must be taken for.
MODELS = {
    "logits": ("classification", lambda r: {"y": class_logits(r, (1,), 10)}),
    "probabilities": ("classification", lambda r: {"y": probabilities(class_logits(r, (1,), 10))}),
    "timid logits": ("classification", lambda r: {"y": class_logits(r, (1,), 10) / 20 + 3}),
    "token classes": ("classification", lambda r: {"logits": class_logits(r, (1, 12), 9)}),
    "YOLOv8": ("detection", lambda r: {"y": anchors(r, False).T[None]}),
    "YOLOv8, anchors first": ("detection", lambda r: {"y": anchors(r, False)[None]}),
    "YOLOv8, from 0 to 1": ("detection", lambda r: {"y": (anchors(r, False) / ([640] * 4 + [1] * CLASSES)).T[None]}),
    "YOLOv5": ("detection", lambda r: {"y": anchors(r, True)[None]}),
    "YOLOv5, anchors last": ("detection", lambda r: {"y": anchors(r, True).T[None]}),
    "DETR": ("detection", detr),
    "DETR with sigmoids": ("detection", lambda r: detr(r, background=False)),
    "Nx6": ("detection", lambda r: {"y": table(r)}),
    "1xNx6, padded": ("detection", lambda r: {"y": np.vstack([table(r), np.zeros((10, 6))])[None]}),
    "Nx7": ("detection", lambda r: {"y": np.column_stack([np.zeros(20), table(r)[:, [0, 1, 2, 3, 5, 4]]])}),
    "1x6xN": ("detection", lambda r: {"y": table(r).T[None]}),
    "YOLOv6": ("detection", yolov6),
    "an output for each stride": ("detection", levels),
    "three outputs": ("detection", three_outputs),
    "four classes": ("detection", four_classes),
    "NMS's indices": ("detection", nms_indices),
    "undecoded maps": ("tensors", lambda r: {"p3": undecoded(r), "p4": undecoded(r)[..., :40, :]}),
    "undecoded SSD": ("classification", ssd),
    "seven log-probabilities": ("classification", lambda r: {"y": np.log(probabilities(class_logits(r, (1,), 7)))}),
    "five classes and a label": ("classification", lambda r: with_argmax(probabilities(class_logits(r, (1,), 5)))),
    "yes or no": ("classification", lambda r: {"y": r.uniform(0, 1, (1, 1))}),
    "tags": ("multi-label", lambda r: {"y": 1 / (1 + np.exp(-tag_logits(r)))}),
    "tags' logits": ("classification", lambda r: {"logits": tag_logits(r)}),
    "events in time": ("tensors", lambda r: {"y": r.uniform(0, 1, (1, 50, 8)) ** np.repeat([4, 9], 4)}),
    "rare spikes": ("tensors", lambda r: {"y": r.normal(5, 0.2, (1, 2, 3000)) + 10 * (r.permutation(3000) < 3)}),
    "lists": ("detection", lists),
    "pixel logits": ("segmentation", lambda r: {"y": pixel_logits(r)}),
    "pixel probabilities": ("segmentation", lambda r: {"y": probabilities(pixel_logits(r), 1)}),
    "pixel classes": ("segmentation", lambda r: {"y": pixel_logits(r).argmax(1)}),
    "one mask": ("segmentation", lambda r: {"y": probabilities(pixel_logits(r), 1)[:, 1:2]}),
    "sentence vector": ("embeddings", lambda r: {"y": r.normal(0, 1, (1, 384))}),
    "token vectors": ("embeddings", lambda r: {"last_hidden_state": r.normal(0, 1, (1, 12, 64))}),
    "next tokens": ("language-model", lambda r: {"logits": class_logits(r, (1, 12), 300) - 80}),
    "quantities": ("tensors", lambda r: {"y": r.normal(1, 0.3, (1, 4)) * [900, 700, 1, 0.02]}),
    "long and mixed": ("tensors", lambda r: {"y": r.normal(0, 1, (1, 2, 500)) * np.repeat([500, 0.1], [490, 10])}),
}


def stored(value):
    return value.astype(np.float32) if value.dtype.kind == "f" else value


def in_fp16(outputs, random):
    """With the error that a few FP16 layers add, and then rounded."""
    for name, value in outputs.items():
        if value.dtype.kind == "f":
            noisy = np.where(value == np.round(value), value, value * random.normal(1, 2e-4, value.shape))
            outputs[name] = noisy.astype(np.float16)


def judged(*arguments, **options):
    judge, judgement = judgement_of(*arguments, **options)
    return judge, judgement.accuracy


def judgement_of(make, change, count=24, task=None, labels=None, seed=0, **cutoffs):
    """With the judge first. `change` edits a copy of each sample's outputs."""
    random = np.random.default_rng(seed)
    answers = [{name: stored(value) for name, value in make(random).items()} for _ in range(count)]
    feed = TOKENS if any(value.shape[1:2] == (12,) for value in answers[0].values()) else IMAGE
    samples = [Sample(feed, None if labels is None else labels(outputs), "a test") for outputs in answers]
    outputs = [Output(i, name, [each[name] for each in answers[:16]], True) for i, name in enumerate(answers[0])]
    examples = Examples(outputs, samples, **cutoffs)
    judge = Judge(recognize(examples, task), examples, 0.01)
    records = []
    for sample, expected in zip(samples, answers):
        actual = {name: value.copy() for name, value in expected.items()}
        change(actual, random)
        records.append(judge.record(list(expected.values()), list(map(stored, actual.values())), sample))
    return judge, judge.judge(records)
