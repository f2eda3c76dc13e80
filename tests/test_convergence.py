"""For each task, a tiny model that is trained on generated data scores well on unseen images."""

import pytest
from convergence import CONVERGENCE_RUNS


@pytest.mark.parametrize("task", CONVERGENCE_RUNS)
def test_tiny_model_converges(task, converged_run):
    converged_run(task).assert_converged()
