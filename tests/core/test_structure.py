"""The source keeps the shape that docs/design.md describes."""

from graphlib import TopologicalSorter

import grimp
import pytest

from polymt.core import registry


def test_no_import_runs_in_a_circle():
    graph = grimp.build_graph("polymt", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


@pytest.mark.parametrize(
    "name", [name for name, value in vars(registry).items() if isinstance(value, registry.Registry)]
)
def test_every_entry_of_a_registry_exists(name):
    assert all(getattr(registry, name).values())
