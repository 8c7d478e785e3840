import functools

import pytest
from helpers import hook, net_trainer

from fitkit.dashboard.following import Follower


def test_a_follower_sees_a_live_run(tmp_path):
    get_follower = functools.cache(lambda: Follower(tmp_path))  # There is no log to follow before the fit begins.
    seen = []

    def look(run):
        follower = get_follower()
        follower.catch_up()
        seen.append((follower.view.activity, follower.view.run.step))

    net_trainer(directory=tmp_path).fit(2, callbacks=[hook(5, on_interval=look)])
    assert seen == [("training", 5), ("training", 10)]


def test_a_view_says_compiling_until_the_next_event(tmp_path):
    seen = []

    def look(run):
        follower = Follower(tmp_path)
        follower.catch_up()
        for event in ({"event": "compiling"}, {"event": "split_begin", "split": "valid", "epoch": 1}):
            follower.view.feed([event])
            seen.append(follower.view.activity)

    net_trainer(directory=tmp_path).fit(1, callbacks=[hook(5, on_interval=look)])
    assert seen == ["compiling", "validating"]


@pytest.mark.parametrize("has_seen_the_end", [False, True])
def test_a_follower_starts_again_when_the_log_is_cut_back(has_seen_the_end, tmp_path):
    get_follower = functools.cache(lambda: Follower(tmp_path))
    net_trainer(directory=tmp_path).fit(2, callbacks=[hook(5, on_interval=lambda run: get_follower().catch_up())])
    follower = get_follower()
    if has_seen_the_end:
        follower.catch_up()
    history = net_trainer(directory=tmp_path, if_exists="overwrite", seed=1).fit(3).history
    follower.catch_up()
    assert follower.view.history["val_loss"] == history["val_loss"]
