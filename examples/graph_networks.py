"""Trains a two-layer GCN and GAT with Tilewright's layers, and from the same start with PyTorch Geometric's.

    python examples/graph_networks.py --device cuda --nodes 200000 --compile
    python examples/graph_networks.py --edges email-Enron.txt.gz

It checks that the losses agree, and times a training step. It needs `pip install torch torch_geometric`.
"""

import argparse
import statistics
import time
import warnings

import numpy as np
import torch
import torch_geometric.nn as geometric
from torch.nn.functional import cross_entropy, elu
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

import tilewright as tw

FEATURES, HIDDEN, HEADS, CLASSES = 64, 128, 4, 16


class Network(torch.nn.Module):
    def __init__(self, library, kind, **options):
        super().__init__()
        if kind == "GCN":
            self.first = library.GCNConv(FEATURES, HIDDEN, **options)
            self.second = library.GCNConv(HIDDEN, CLASSES, **options)
        else:
            self.first = library.GATConv(FEATURES, HIDDEN // HEADS, HEADS)
            self.second = library.GATConv(HIDDEN, CLASSES)

    def forward(self, x, edges):
        return self.second(elu(self.first(x, edges)), edges)


def communities(nodes, rng):
    """Nodes with few or many edges, most of them to others of their class."""
    labels = rng.integers(0, CLASSES, nodes)
    by_class = np.argsort(labels)
    sources = (nodes * rng.random(8 * nodes) ** 2).astype(int)
    near = np.argsort(by_class)[sources] + rng.normal(0, nodes / CLASSES / 4, len(sources)).astype(int)
    return np.stack([sources, by_class[near % nodes]]), labels


def data(args):
    rng = np.random.default_rng(0)
    if args.edges:
        matrix = tw.sparse.read(args.edges)
        ends, labels = np.stack(matrix.tocoo().coords), rng.integers(0, CLASSES, max(matrix.shape))
    else:
        ends, labels = communities(args.nodes, rng)
    x = rng.standard_normal((CLASSES, FEATURES))[labels] + 4 * rng.standard_normal((len(labels), FEATURES))
    tensors = torch.tensor(x).float(), to_undirected(torch.tensor(ends).long()), torch.tensor(labels)
    return (each.to(args.device) for each in tensors)


def ways(kind, edge_index, nodes, budget):
    """Each has a title, a library, its layers' options, and a function that makes its form of the edges."""

    def matrix(weights=None, edges=edge_index):
        return to_torch_csr_tensor(edges.flip(0), weights, nodes)

    columns = FEATURES if kind == "GCN" else HIDDEN // HEADS
    yield "Tilewright", tw.nn, {}, lambda: tw.nn.Graph(edge_index, nodes, columns=columns, budget=budget)
    yield "PyG, edge_index", geometric, {"cached": True}, lambda: edge_index
    if kind == "GCN":
        yield (
            "PyG, CSR",
            geometric,
            {"normalize": False},
            lambda: matrix(*gcn_norm(edge_index, None, nodes)[::-1]),
        )


def train(model, x, edges, labels, steps):
    """The losses, the seconds of each step, and on a GPU the most memory that PyTorch held."""
    optimizer, losses, seconds = torch.optim.Adam(model.parameters(), 0.01, fused=True), [], []
    for step in range(steps):
        if x.is_cuda and step == 2:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = cross_entropy(model(x, edges), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds, torch.cuda.max_memory_allocated() if x.is_cuda else 0


def compare(kind, x, edge_index, labels, args):
    state, expected, best = Network(geometric, kind).state_dict(), None, {}
    for title, library, options, make_edges in ways(kind, edge_index, len(x), args.budget):
        start = time.perf_counter()
        edges = make_edges()
        set_up = time.perf_counter() - start
        for is_compiled in [False, True] if args.compile else [False]:
            model = Network(library, kind, **options).to(args.device)
            model.load_state_dict(state)
            torch.compiler.reset()
            losses, seconds, memory = train(
                torch.compile(model) if is_compiled else model, x, edges, labels, args.steps
            )
            expected = expected or losses
            np.testing.assert_allclose(losses, expected, rtol=1e-3)
            step = statistics.median(seconds[2:])
            best[library] = min(step, best.get(library, step))
            print(
                f"{kind}, {title}{', compiled' if is_compiled else ''}: loss {losses[0]:.4f} to "
                f"{losses[-1]:.4f}; {set_up + seconds[0]:.2f} s to the first step's end, "
                f"then {step * 1e3:.2f} ms a step" + (f"; {memory / 1e6:,.0f} MB" if memory else "")
            )
        del edges, model
    print(f"{kind}: the losses agree, and a step is {best[geometric] / best[tw.nn]:.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--edges", help="a file that tw.sparse.read takes; by default a graph is generated")
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--budget", type=float, default=0, help="seconds to search Tilewright's kernels")
    parser.add_argument("--compile", action="store_true", help="also time each way under torch.compile")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    x, edge_index, labels = data(args)
    print(f"{len(x):,} nodes and {edge_index.shape[1]:,} edges, on {args.device}")
    torch.manual_seed(0)
    for kind in "GCN", "GAT":
        compare(kind, x, edge_index, labels, args)
