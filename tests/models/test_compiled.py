import pytest
import torch

from models.tiny import assert_alike, pair, step


@pytest.fixture
def backend():
    """Keeps each graph that it is given, and runs it as it is."""

    def keep(graph, inputs):
        keep.graphs.append(graph)
        return graph

    keep.graphs = []
    torch.compiler.reset()
    yield keep
    torch.compiler.reset()


# Between them, these two use every replacement.
@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_training_step_is_one_graph(backend, family):
    stock, patched = pair(family, use_cache=False)
    patched.compile(backend=backend, fullgraph=True)
    assert_alike(step(patched), step(stock))
    assert len(backend.graphs) == 1


def test_layers_that_are_compiled_one_by_one_share_their_graphs(backend):
    stock, patched = pair("phi3", num_hidden_layers=4, use_cache=False)
    for layer in patched.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_alike(step(patched), step(stock))
    assert len(backend.graphs) == 2  # the first layer has no add to finish
