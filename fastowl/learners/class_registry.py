"""A learner's classes, and the session that introduced each."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

from fastowl.stats.metrics import encode_labels
from fastowl.utils.typing import Label


class ClassInfo(NamedTuple):
    """One class. `discovered` is true until it is renamed or receives labeled samples."""

    name: Label
    session: int
    discovered: bool


@dataclass(frozen=True)
class ClassRegistry:
    """An immutable list of classes, in class index order. Each update returns a new registry.

    Attributes:
        classes: The classes.
        session_count: The number of `fit`, `discover` and `teach` calls so far.
        last_new_number: The highest N of any `new-N` name that has been assigned.
    """

    classes: list[ClassInfo] = field(default_factory=list)
    session_count: int = 0
    last_new_number: int = 0

    def __len__(self) -> int:
        return len(self.classes)

    @cached_property
    def names(self) -> list[Label]:
        """The class names, in class index order."""
        return [info.name for info in self.classes]

    def get_indices(self, class_names: Iterable[Label]) -> list[int]:
        """Return the class index of each name in `class_names`.

        Raises:
            ValueError: If a name is not registered.
        """
        class_names = list(class_names)
        index_by_name = {name: index for index, name in enumerate(self.names)}
        if unknown_names := [x for x in dict.fromkeys(class_names) if x not in index_by_name]:
            raise ValueError(f"there is no class named {', '.join(map(repr, unknown_names))}")
        return [index_by_name[name] for name in class_names]

    def add_labeled_classes(self, labels: Sequence[Label]) -> "ClassRegistry":
        """Add a session with these `labels`. The new ones are appended in sorted order."""
        label_set = set(labels)
        existing = [
            x._replace(discovered=False) if x.name in label_set else x for x in self.classes
        ]
        new_names = encode_labels(list(label_set - set(self.names)))[0]
        added = [ClassInfo(name, self.session_count, discovered=False) for name in new_names]
        return replace(self, classes=existing + added, session_count=self.session_count + 1)

    def add_discovered_classes(self, class_count: int) -> "ClassRegistry":
        """Add a session with `class_count` classes named `new-N`. No N is ever reused."""
        used_names = set(self.names)
        unused_numbers = (
            n for n in count(self.last_new_number + 1) if f"new-{n}" not in used_names
        )
        numbers = list(islice(unused_numbers, class_count))
        added = [ClassInfo(f"new-{n}", self.session_count, discovered=True) for n in numbers]
        return ClassRegistry(
            classes=self.classes + added,
            session_count=self.session_count + 1,
            last_new_number=max([self.last_new_number, *numbers]),
        )

    def rename_classes(self, new_names: Mapping[Label, Label]) -> "ClassRegistry":
        """Apply `new_names`, a mapping from current to new name.

        Raises:
            ValueError: If a current name is not registered, or two classes would share a name.
        """
        classes = list(self.classes)
        for index, name in zip(self.get_indices(new_names), new_names.values(), strict=True):
            classes[index] = classes[index]._replace(name=name, discovered=False)
        name_counts = Counter(info.name for info in classes)
        if duplicates := [name for name, occurrences in name_counts.items() if occurrences > 1]:
            raise ValueError(f"two classes would be named {', '.join(map(repr, duplicates))}")
        return replace(self, classes=classes)

    def select_classes(self, class_indices: Iterable[int]) -> "ClassRegistry":
        """Keep only the classes at `class_indices`, which are renumbered from 0."""
        return replace(self, classes=[self.classes[index] for index in class_indices])
