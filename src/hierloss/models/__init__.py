"""Built-in models. Each constructor takes `frame_shape` and `outputs`, the number of outputs per frame."""

from hierloss.models.attention import ClipAttention
from hierloss.models.backbone import Timm
from hierloss.models.bags import BagNet
from hierloss.models.conv import ConvNet, ImageNetwork
from hierloss.models.crnn import CRNN
from hierloss.models.ensemble import Ensemble
from hierloss.models.mlp import MLP
from hierloss.models.penalties import with_penalties
from hierloss.models.recurrent import GRU
from hierloss.models.table import TableNet, Trend, tabular

__all__ = [
    "CRNN",
    "GRU",
    "MLP",
    "BagNet",
    "ClipAttention",
    "ConvNet",
    "Ensemble",
    "ImageNetwork",
    "TableNet",
    "Timm",
    "Trend",
    "tabular",
    "with_penalties",
]
