"""Session splits, scoring and the protocol registry."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastowl.data.samples import ImageSet
from fastowl.datasets.registry import DATASETS
from fastowl.datasets.splits import Splits
from fastowl.evaluation.protocol import SessionData, SessionScores
from fastowl.evaluation.published import PAPER_TABLES
from fastowl.evaluation.registry import PROTOCOLS, resolve_protocol
from tests.evaluation.factories import make_fake_image_set, make_fake_splits, make_few_shot_protocol


def get_sources(sessions, field_name):
    return {source for session in sessions for source in getattr(session, field_name).sources}


def test_cifar100_matches_dmcl_table_1():
    sessions = PROTOCOLS["cifar100"].split_sessions(*make_fake_splits(100, 500, 100))
    assert Counter(sessions[0].train.labels) == dict.fromkeys(range(70), 400)
    for known_count, session in zip((70, 80, 90), sessions[1:], strict=True):
        expected = dict.fromkeys(range(known_count), 25)
        expected |= dict.fromkeys(range(known_count, known_count + 10), 400)
        assert Counter(session.train.labels) == expected
        assert Counter(session.test.labels) == dict.fromkeys(range(known_count + 10), 100)
        assert not set(session.train.sources) & set(sessions[0].train.sources)


def test_cifar100_few_shot_matches_finefmpl_table_1():
    protocol, splits = PROTOCOLS["cifar100-few-shot"], make_fake_splits(100, 500, 100)
    sessions, reseeded = (protocol.split_sessions(*splits, seed=seed) for seed in (0, 1))
    assert Counter(sessions[0].train.labels) == dict.fromkeys(range(60), 500)
    assert sessions[0] == reseeded[0]
    for start, session, other in zip(range(60, 100, 5), sessions[1:], reseeded[1:], strict=True):
        assert Counter(session.train.labels) == dict.fromkeys(range(start, start + 5), 5)
        assert len(session.test) == 100 * (start + 5)
        assert session.train != other.train


@pytest.mark.parametrize(
    ("name", "class_count", "class_size", "expected_sizes"),
    [
        ("cifar100-happy", 100, 500, [50 * 400, 10 * 400 + 50 * 25]),
        ("tiny-imagenet", 200, 500, [140 * 400, 20 * 400 + 140 * 25]),
        ("imagenet100", 100, 1300, [70 * 1000, 10 * 1000 + 70 * 60]),
        ("cub200", 200, 30, [140 * 25, 20 * 25 + 140 * 5]),
        ("cub200-few-shot", 200, 30, [100 * 30, 10 * 5]),
        ("mini-imagenet-few-shot", 100, 500, [60 * 500, 5 * 5]),
    ],
)
def test_session_sizes_match_papers(name, class_count, class_size, expected_sizes):
    sessions = PROTOCOLS[name].split_sessions(*make_fake_splits(class_count, class_size, 1))
    assert [len(session.train) for session in sessions[:2]] == expected_sizes
    assert len(sessions[-1].test) == class_count


def get_session_classes(protocol_name, **options):
    sessions = PROTOCOLS[protocol_name].split_sessions(*make_fake_splits(200, 2, 1), **options)
    return [session.class_names for session in sessions]


def test_cub200_follows_semantic_shift_split_and_shuffles_only_unlabeled_classes():
    base, *incremental = get_session_classes("cub200")
    class_order = sum(incremental, base)
    assert sorted(class_order) == list(range(200))
    # The first class of the known, Hard, Medium and Easy groups.
    assert [class_order[index] for index in (0, 100, 134, 168)] == [150, 29, 152, 20]
    shuffled_base, *shuffled = get_session_classes("cub200", shuffle_classes=True)
    assert shuffled_base == base
    assert shuffled != incremental
    assert sorted(sum(shuffled, base)) == list(range(200))


def test_cub200_few_shot_takes_classes_in_id_order():
    assert list(chain(*get_session_classes("cub200-few-shot"))) == list(range(200))


@given(st.integers(0, 99), st.integers(0, 99), st.integers(31, 60), st.booleans())
def test_train_validation_and_test_are_disjoint(seed, other_seed, class_size, has_test):
    train, test = make_fake_splits(20, class_size, 3)

    def split_sessions(**options):
        return PROTOCOLS["small"].split_sessions(
            train, test if has_test else None, shuffle_classes=True, **options
        )

    validation, final = split_sessions(seed=seed, validate=True), split_sessions(seed=other_seed)
    assert not get_sources(validation, "test") & get_sources(validation, "train")
    assert not get_sources(final, "test") & get_sources(final + validation, "train")
    assert not get_sources(final, "test") & get_sources(validation, "test")
    assert final == split_sessions(seed=other_seed)


def test_discovery_summary_has_forgetting_and_discovery():
    scores = [
        SessionScores(all=90, known=90, novel=0, base=90, classes_added=0, seconds=0),
        SessionScores(all=80, known=0, novel=60, base=85, classes_added=0, seconds=0),
        SessionScores(all=70, known=0, novel=40, base=88, classes_added=0, seconds=0),
    ]
    summary = PROTOCOLS["cifar100"].summarize_scores(scores)
    assert summary == {"mean All": 75, "forgetting": 5, "discovery": 50}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Hungarian matching undoes the swap of classes 0 and 1, and only class 3 is novel.
        ("small", {"all": 87.5, "known": 100, "novel": 0, "base": 100}),
        # Labels match by name, and classes 2 and 3 are novel.
        ("small-few-shot", {"all": 25, "known": 0, "novel": 200 / 3, "base": 0}),
    ],
)
def test_last_session_scores_follow_protocol_definition(name, expected):
    prediction_by_label = {0: 1, 1: 0, 2: 2, 3: 0}
    learner = SimpleNamespace(
        classes=[],
        fit=lambda *_: None,
        teach=lambda *_: None,
        discover=lambda *_: None,
        predict=lambda sources: SimpleNamespace(labels=[*map(prediction_by_label.get, sources)]),
    )
    # Class 1 has more samples than class 3, so it takes the predicted label 0 that they share.
    labels = [0, 0, 1, 1, 1, 2, 2, 3]
    test = ImageSet(labels, labels)
    sessions = [SessionData(classes, test, test) for classes in ([0, 1], [2], [3])]
    *_, scores = PROTOCOLS[name].run_sessions(learner, sessions)
    assert {key: getattr(scores, key) for key in expected} == pytest.approx(expected)


def test_shot_lists_select_by_index_or_path(tmp_path):
    paths = [Path(f"data/{index % 4}/{index}.jpg") for index in range(40)]
    train, test = ImageSet(paths, [0, 1, 2, 3] * 10), make_fake_image_set("test", 4, 1)
    protocol = make_few_shot_protocol(session_count=2, shot_list_directory=tmp_path)
    (tmp_path / "session_2.txt").write_text("6\n2\n")
    (tmp_path / "session_3.txt").write_text("CUB/images/3/7.jpg\n")
    sessions = protocol.split_sessions(train, test)
    assert [session.train for session in sessions[1:]] == [train.select([6, 2]), train.select([7])]
    (tmp_path / "session_2.txt").write_text("5\n")
    with pytest.raises(ValueError, match="order of the original files"):
        protocol.split_sessions(train, test)


def test_ambiguous_shot_list_entry_raises(tmp_path):
    paths = [Path(f"{index % 4}/{index // 4}.jpg") for index in range(8)]
    train, test = ImageSet(paths, [0, 1, 2, 3] * 2), make_fake_image_set("test", 4, 1)
    (tmp_path / "session_2.txt").write_text("other/1.jpg\n")
    with pytest.raises(ValueError, match="matches 4 images"):
        make_few_shot_protocol(shot_list_directory=tmp_path).split_sessions(train, test)


@given(st.sampled_from(["any", "any-few-shot"]), st.integers(2, 60), st.integers(2, 80))
def test_scaled_protocol_uses_every_class(name, class_count, class_size):
    train = make_fake_image_set("train", class_count, class_size)
    protocol, splits = resolve_protocol(name, Splits(train, None))
    sessions = protocol.split_sessions(*splits)
    assert len(sessions) > 1
    assert sorted(label for session in sessions for label in session.class_names) == [
        *range(class_count)
    ]
    assert not get_sources(sessions, "test") & get_sources(sessions, "train")


@pytest.mark.parametrize("suffix", ["", "-few-shot"])
def test_scaled_protocol_equals_paper_protocol_on_cifar100(suffix):
    protocol, _ = resolve_protocol(f"any{suffix}", Splits(*make_fake_splits(100, 500, 1)))
    assert replace(protocol, dataset="cifar100") == PROTOCOLS[f"cifar100{suffix}"]


def test_protocols_name_registered_datasets():
    assert {protocol.dataset for protocol in PROTOCOLS.values()} <= {*DATASETS, None}


@pytest.mark.parametrize("update_method", PAPER_TABLES)
def test_published_scores_name_protocols_of_their_table(update_method):
    rows = [row for table in PAPER_TABLES[update_method].values() for row in table]
    names = {name for row in rows for name in row.published_scores}
    assert {PROTOCOLS[name].update_method for name in names} == {update_method}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_registry_import_does_not_load_torch():
    code = "import sys, fastowl.evaluation.registry; print('torch' in sys.modules)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"False"
