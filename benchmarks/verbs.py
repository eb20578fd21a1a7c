"""`python -m benchmarks.verbs`: time each learner method, through Python or the command line.

Each is timed with an empty embedding cache and, if it uses the cache, again with a warm one.
"""

import argparse
import shutil
import tempfile
from copy import copy
from pathlib import Path

import fastowl
from benchmarks import inputs
from benchmarks.measure import measure_call, measure_command
from benchmarks.report import format_header, format_row
from fastowl.learners.registry import get_learner_class, get_learner_names

METHODS = ("fit", "discover", "teach", "predict", "report")


def create_python_timer(learner_class, root, image_size):
    """Return a function from a method name to its seconds and the MiB that it allocated."""
    cache = fastowl.EmbeddingCache(folder=root / "cache")
    learner = learner_class(fastowl.Backbone(learner_class.backbone, size=image_size), cache=cache)
    calls = {
        "fit": lambda: learner.fit(root / "known"),
        "discover": lambda: copy(learner).discover(root / "new"),
        "teach": lambda: copy(learner).teach(root / "new"),
        "predict": lambda: learner.predict(root / "known"),
        "report": lambda: fastowl.report(learner, root / "known"),
    }
    return lambda method: measure_call(calls[method])


def create_cli_timer(learner_name, root):
    """Return a function from a command name to its process's seconds and peak MiB."""
    commands = {
        "fit": f"fit a.owl known --learner {learner_name}",
        "discover": "discover a.owl new --save-as b.owl",
        "teach": "teach a.owl new --save-as b.owl",
        "predict": "predict a.owl known",
        "report": "report a.owl known a.html",
    }
    environment = inputs.make_cache_environment(root / "cache")
    return lambda method: measure_command(f"{commands[method]} --force --quiet", root, environment)


def measure_method(timer, learner_class, method, root):
    """Return a table cell. `report` follows `predict`, so it runs only with a warm cache."""
    if method != "report":
        if not hasattr(learner_class, method):
            return ""
        shutil.rmtree(root / "cache", ignore_errors=True)
    seconds, peak_mib = timer(method)
    uses_cache = method == "predict" or (learner_class is fastowl.Owl and method != "report")
    warm_seconds = f" ({timer(method)[0]:.2f})" if uses_cache else ""
    return f"{seconds:.1f}{warm_seconds} s, {peak_mib:,.0f} MiB"


def main():
    learner_names = get_learner_names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--photographs", action="store_true", help="12 megapixels, not 32 pixels")
    parser.add_argument("--learners", nargs="+", choices=learner_names, default=learner_names)
    parser.add_argument("--verbs", dest="methods", nargs="+", choices=METHODS, default=METHODS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--shell", action="store_true", help="through the command line")
    mode.add_argument("--size", type=int, help="backbone input size; a small one shows overheads")
    arguments = parser.parse_args()
    print(*format_header("Learner", *(f"`{method}`" for method in arguments.methods)), sep="\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        new_classes = range(20, 20 + max(5, arguments.images // 500))
        for directory_name, classes in (("known", range(20)), ("new", new_classes)):
            inputs.write_class_directories(
                root / directory_name, classes, arguments.images, photographs=arguments.photographs
            )
        for name in arguments.learners:
            learner_class = get_learner_class(name)
            if arguments.shell:
                timer = create_cli_timer(name, root)
            else:
                timer = create_python_timer(learner_class, root, arguments.size)
            cells = [
                measure_method(timer, learner_class, method, root) for method in arguments.methods
            ]
            print(format_row(f"`{learner_class.__name__}`", *cells), flush=True)


if __name__ == "__main__":
    main()
