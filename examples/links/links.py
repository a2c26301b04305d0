"""Link prediction: the forward pass takes no input, and scores every candidate edge of the graph.

The data: which characters of Les Misérables appear together, from D. E. Knuth's Stanford GraphBase, as NetworkX
ships it.
"""

import networkx
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAUROC

from runner.tasks import WholeGraph

ADJACENCY = torch.tensor(networkx.to_numpy_array(networkx.les_miserables_graph(), weight=None), dtype=torch.float32)
PAIRS = torch.triu_indices(len(ADJACENCY), len(ADJACENCY), offset=1)
LINKED = ADJACENCY[PAIRS[0], PAIRS[1]]
ORDER = torch.randperm(len(LINKED), generator=torch.Generator().manual_seed(0))
SPLITS = dict(zip(("test", "val", "train"), ORDER.tensor_split([440, 730]), strict=True))


class Auc(BinaryAUROC):
    def update(self, preds: Tensor, target: Tensor) -> None:
        super().update(preds.sigmoid(), target.long())


def pairs(split: str) -> TensorDataset:
    return WholeGraph.dataset(LINKED, SPLITS[split])


class Autoencoder(nn.Module):
    """Two graph convolutions over the training edges alone, and a dot product for each pair."""

    def __init__(self, width: int) -> None:
        super().__init__()
        rows, columns = PAIRS[:, SPLITS["train"]]
        known = torch.eye(len(ADJACENCY))
        known[rows, columns] = known[columns, rows] = LINKED[SPLITS["train"]]
        scale = known.sum(1).rsqrt()
        self.register_buffer("neighbours", scale[:, None] * known * scale, persistent=False)
        self.register_buffer("pairs", PAIRS.clone(), persistent=False)
        self.features = nn.Parameter(torch.randn(len(known), width))
        self.layer = nn.Sequential(nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, width))
        self.bias = nn.Parameter(torch.tensor([-3.0]))

    def forward(self) -> Tensor:
        nodes = self.neighbours @ self.layer(self.neighbours @ self.features)
        return (nodes @ nodes.T)[self.pairs[0], self.pairs[1]] + self.bias
