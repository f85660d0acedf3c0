import pytest

from benchmarks import layout, planner
from tests.benchmarks.conftest import SCALE


@pytest.mark.long
def test_the_memory_of_a_server_under_updates_is_foreseen(folder):
    (result,) = planner.memory(folder, SCALE, ["virtual, under updates"]).values()
    assert 0.75 < result["estimate / peak"] < 1.33


@pytest.mark.long
def test_a_layout_saves_reads_on_clusters_alone(folder):
    ratios = [result["after / before"] for result in layout.run(folder, SCALE).values()]
    assert ratios[0] < 0.6 and max(ratios) <= 1.02
