from . import nn as nn
from . import ops as ops
from .backbones.backbone import Backbone as Backbone
from .cache.embeddings import EmbeddingCache as EmbeddingCache
from .cache.view_store import ViewStore as ViewStore
from .data.readers import read_images as read_images
from .data.samples import ImageSet as ImageSet
from .learners.base import Learner as Learner
from .learners.baselines.fecam import FeCAM as FeCAM
from .learners.baselines.ncm import NCM as NCM
from .learners.baselines.ranpac import RanPAC as RanPAC
from .learners.cgcd.base_cgcd import BaseCGCD as BaseCGCD
from .learners.cgcd.dmcl import DMCL as DMCL
from .learners.cgcd.happy import Happy as Happy
from .learners.embedding import EmbeddingLearner as EmbeddingLearner
from .learners.finefmpl import FineFMPL as FineFMPL
from .learners.loading import load as load
from .learners.owl import Owl as Owl
from .learners.registry import register_learner as register_learner
from .reports.html import report as report
from .training.config import Schedule as Schedule

__version__: str
