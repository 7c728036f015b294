import math

import pytest

import kit


@pytest.mark.parametrize("rewards", [{"step": math.nan}, {"step": -math.inf}, {"step": "-1"}, ["step"]])
@pytest.mark.parametrize("task", ["ad_review", "code_repair", "desktop"])
def test_a_reward_that_is_no_number_is_refused_as_the_task_is_built(task, rewards):
    with pytest.raises(kit.KitError, match="number"):
        getattr(kit.tasks, task)("easy", rewards=rewards)
