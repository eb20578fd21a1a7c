"""The papers' tables: the experiment that each row runs, and its published scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TableRow:
    """One row of a paper's table.

    Attributes:
        label: The text of the row's first column.
        learner_name: The learner's command-line name.
        settings: Overrides of the learner's settings.
        published_scores: The published mean All or average accuracy, by protocol name.
        estimate_count: Withhold the number of new classes from the learner.
    """

    label: str
    learner_name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    published_scores: Mapping[str, float] = field(default_factory=dict)
    estimate_count: bool = False


_OWL = TableRow(label="Owl", learner_name="owl")
_DMCL = TableRow(
    label="DMCL",
    learner_name="dmcl",
    published_scores={
        "cifar100": 76.36,
        "imagenet100": 80.83,
        "tiny-imagenet": 72.82,
        "cub200": 77.88,
    },
)
_VISUAL_ONLY = TableRow(
    label="No text",
    learner_name="dmcl",
    settings={"prompt": "none"},
    published_scores={"cifar100": 45.43},
)
_FINEFMPL = TableRow(
    label="FineFMPL",
    learner_name="finefmpl",
    published_scores={
        "cifar100-few-shot": 84.2,
        "cub200-few-shot": 79.7,
        "mini-imagenet-few-shot": 93.4,
    },
)

# Keyed by the protocol's `update_method`, then by table name.
PAPER_TABLES: dict[str, dict[str, list[TableRow]]] = {
    "discover": {
        # DMCL, tables 2 and 3
        "methods": [
            TableRow(label="Base-CGCD", learner_name="base-cgcd"),
            TableRow(
                label="Happy",
                learner_name="happy",
                published_scores={
                    "cifar100": 76.00,
                    "imagenet100": 78.56,
                    "tiny-imagenet": 72.13,
                    "cub200": 75.00,
                },
            ),
            _DMCL,
            _OWL,
        ],
        # DMCL, table 4
        "fusions": [
            _VISUAL_ONLY,
            TableRow(
                label="Adaptive",
                learner_name="dmcl",
                settings={"fusion": "adaptive"},
                published_scores={"cifar100": 75.22},
            ),
            TableRow(
                label="Average",
                learner_name="dmcl",
                settings={"fusion": "average"},
                published_scores={"cifar100": 74.89},
            ),
            TableRow(
                label="Concatenation",
                learner_name="dmcl",
                settings={"fusion": "concatenation"},
                published_scores={"cifar100": 70.22},
            ),
            _DMCL,
        ],
        # DMCL, table 5
        "prompts": [
            TableRow(
                label="ORACLE, reads hidden labels",
                learner_name="dmcl-oracle",
                published_scores={"cifar100": 82.42},
            ),
            _VISUAL_ONLY,
            TableRow(
                label="Fixed prompt",
                learner_name="dmcl",
                settings={"prompt": "fixed"},
                published_scores={"cifar100": 63.78},
            ),
            TableRow(
                label="No dual-modal loss",
                learner_name="dmcl",
                settings={"dual_modal": False},
                published_scores={"cifar100": 51.67},
            ),
            _DMCL,
        ],
        # DMCL, table 6
        "count": [
            TableRow(
                label="Happy",
                learner_name="happy",
                published_scores={"cifar100": 66.80},
                estimate_count=True,
            ),
            TableRow(
                label="DMCL",
                learner_name="dmcl",
                published_scores={"cifar100": 67.20},
                estimate_count=True,
            ),
            TableRow(label="Owl", learner_name="owl", estimate_count=True),
        ],
    },
    "teach": {
        "methods": [_FINEFMPL, _OWL],
        # FineFMPL, table 3
        "ablations": [
            TableRow(
                label="Zero-shot CLIP",
                learner_name="finefmpl",
                settings={"zero_shot": True},
                published_scores={
                    "cifar100-few-shot": 69.1,
                    "cub200-few-shot": 58.2,
                    "mini-imagenet-few-shot": 87.8,
                },
            ),
            TableRow(
                label="Global level",
                learner_name="finefmpl",
                settings={"levels": "global"},
                published_scores={
                    "cifar100-few-shot": 83.1,
                    "cub200-few-shot": 79.0,
                    "mini-imagenet-few-shot": 92.8,
                },
            ),
            TableRow(
                label="Object level",
                learner_name="finefmpl",
                settings={"levels": "object"},
                published_scores={
                    "cifar100-few-shot": 82.3,
                    "cub200-few-shot": 66.0,
                    "mini-imagenet-few-shot": 90.9,
                },
            ),
            TableRow(
                label="Visual pathway",
                learner_name="finefmpl",
                settings={"pathways": "visual"},
                published_scores={
                    "cifar100-few-shot": 79.8,
                    "cub200-few-shot": 77.9,
                    "mini-imagenet-few-shot": 91.4,
                },
            ),
            _FINEFMPL,
        ],
        # FineFMPL, figure 6
        "sweep": [
            TableRow(label=f"{name} {value}", learner_name="finefmpl", settings={name: value})
            for name in ("alpha", "beta")
            for value in (0.5, 1.0, 1.5, 2.0)
        ],
    },
}
