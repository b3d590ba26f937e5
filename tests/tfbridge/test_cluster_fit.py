"""tf-keras's `fit` on two workers, with and without a server."""

import pytest
from support.training import tf_config
from support.zygote import Zygote


@pytest.fixture(scope="module")
def zygote(tmp_path_factory):
    with Zygote(tmp_path_factory.mktemp("fit"), TF_USE_LEGACY_KERAS="1") as started:
        yield started


def fit(zygote, folder, servers, fatal_step=None):
    configs = [tf_config("worker", i, 2, servers) for i in range(2)]
    function = "support.fitting_worker:run"
    workers = [zygote.call(function, folder, fatal_step, TF_CONFIG=config) for config in configs]
    return [worker.wait() for worker in workers]


def test_a_resumed_fit_without_servers_has_the_bits_of_a_whole_one_with_a_server(zygote, tmp_path):
    zygote.command("serve", tmp_path / "server", "--port", 3000)
    whole = [outcome.json for outcome in fit(zygote, tmp_path, servers=1)]
    assert [outcome.code for outcome in fit(zygote, tmp_path, 0, fatal_step=9)] == [1, 9]
    resumed = [outcome.json for outcome in fit(zygote, tmp_path, 0)]
    assert resumed[0]["resumed"] in (6, 8)
    assert all(each["weights"] == whole[0]["weights"] for each in whole + resumed)
