"""`python -m benchmarks.owl_scale`: the time of `Owl`'s methods with a full sample store.

The embeddings are synthetic. `--scale 10` multiplies the store and every batch by ten.
"""

import argparse
import copy
import time
from functools import partial

import torch

from benchmarks.measure import measure_call
from fastowl import Owl

FEATURE_DIM = 768
NOISE_STD = 1.5
NEW_CLASS_COUNT = 20


def sample_embeddings(class_means, labels, generator):
    noise = torch.randn(len(labels), FEATURE_DIM, generator=generator)
    return noise.mul_(NOISE_STD).add_(class_means[labels])


def print_measurement(name, function):
    start = time.process_time()
    seconds, peak_mib = measure_call(function)
    cpu_seconds = time.process_time() - start
    print(
        f"{name}: {seconds:.2f} s ({cpu_seconds:.2f} s of CPU), {peak_mib:,.0f} MiB added",
        flush=True,
    )


def measure_methods(class_count, scale):
    generator = torch.Generator().manual_seed(0)
    class_means = torch.randn(class_count + NEW_CLASS_COUNT, FEATURE_DIM, generator=generator)

    def sample_batch(row_count, batch_class_count=class_count):
        labels = torch.arange(row_count * scale) % batch_class_count
        return sample_embeddings(class_means, labels, generator), labels

    owl = Owl(None, max_samples=100_000 * scale)
    embeddings, labels = sample_batch(100_000)
    print(f"{class_count:,} classes, {len(labels):,} stored samples")
    print_measurement("fit", partial(owl.fit, embeddings, labels))
    stored = embeddings[: 100 * scale].clone()
    del embeddings
    queries = sample_batch(10_000)[0]
    unlabeled = sample_batch(4000)[0]
    new_labels = class_count + torch.arange(1000 * scale) % NEW_CLASS_COUNT
    unlabeled = torch.cat([unlabeled, sample_embeddings(class_means, new_labels, generator)])
    taught = sample_batch(100)
    calls = {
        "first predict, of 1": lambda learner: learner.predict(queries[:1]),
        f"predict {len(queries):,}": lambda learner: learner.predict(queries),
        f"teach {len(stored):,}": lambda learner: learner.teach(*taught),
        f"discover {len(unlabeled):,}": lambda learner: learner.discover(unlabeled),
        "forget": lambda learner: learner.forget(0),
        "merge": lambda learner: learner.merge(0, 1),
        f"remove {len(stored):,}": lambda learner: learner.remove(stored),
        "find_label_errors": lambda learner: learner.find_label_errors(),
    }
    for name, call in calls.items():
        # States are immutable, so a shallow copy leaves `owl` as it was.
        print_measurement(name, partial(call, copy.copy(owl)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--scale", type=int, default=1)
    arguments = parser.parse_args()
    for class_count in arguments.classes:
        measure_methods(class_count, arguments.scale)


if __name__ == "__main__":
    main()
