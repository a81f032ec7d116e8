"""Rollouts of one real Serve LLM application: two replicas on two nodes, with requests flowing.

Each test begins on whatever the last one left. tests/rollouts has the protocol's other cases.
"""

import asyncio
import concurrent.futures
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

import raywei
from raywei.integrations.vllm.prefetch import CheckpointPrefetch
from testkit.tiny_llm import save_fine_tune, save_tokenizer, start_fresh_engines
from testkit.vllm_process import SERVE_VERSION, environment, import_from_here
from tests.chaos.rollouts import kill_driver, kill_replica

pytestmark = pytest.mark.timeout(900)

APP, MODEL = "chat", "org/tiny-1.0"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollout")
    variables = environment(SERVE_VERSION, folder) | {"RAYWEI_ROOT": f"{folder}/head/store"}
    with mock.patch.dict(os.environ, variables), pytest.MonkeyPatch.context() as patch:
        import_from_here(patch)
        folders = [str(save_fine_tune(folder / f"v{number}", number)) for number in range(3)]
        fresh_tokens = start_fresh_engines(folders)
        from testkit.serve_llm import two_replicas

        def publish():
            assert raywei.publish("tiny", folders[0], keep=1).number == 1
            return "raywei://tiny"

        with two_replicas(folder, publish) as (application, cluster):
            sources = ["raywei://tiny@1", raywei.publish("tiny", folders[1], keep=2).uri, folders[2]]
            tokens = dict(zip(sources, fresh_tokens(), strict=True))
            yield SimpleNamespace(app=application, cluster=cluster, folder=folder, folders=folders, tokens=tokens)


@pytest.fixture(autouse=True)
def root(site):
    """The driver's store is its node's, as the fixture has set it."""


def served(site):
    """The source whose tokens all replicas give."""
    (tokens,) = set(site.app.tokens_by_replica().values())
    return next(source for source in site.tokens if site.tokens[source] == tokens)


def old_and_new(site):
    old = served(site)
    return old, [*site.tokens][([*site.tokens].index(old) + 1) % len(site.tokens)]


def test_a_rollout_and_an_undo_lose_no_request_and_mix_no_versions(site):
    old, new = old_and_new(site)
    with site.app.traffic() as responses:
        report = raywei.rollout(APP, new.partition("@")[0])
        assert served(site) == new
    assert set(responses) == {site.tokens[old], site.tokens[new]}
    assert (report.model, report.source, report.previous) == (MODEL, new, old)
    assert [one.outcome for one in report.replicas] == ["local_production", "local_hit"]
    assert {node for one in report.replicas for node in one.nodes} == {node.id for node in site.cluster.nodes}

    for _ in range(2):  # which would remove both versions, if the rollout did not hold them
        raywei.publish("tiny", site.folders[2], keep=1)
    assert [version.number for version in raywei.versions("tiny")] == [1, 2, 4]
    with site.app.traffic() as responses:
        report = raywei.rollout(APP, undo=True, model=MODEL)
        assert served(site) == old
    assert set(responses) == {site.tokens[old], site.tokens[new]}
    assert [one.outcome for one in report.replicas] == ["local_hit"] * 2


def test_bad_input_is_refused_with_its_cause_before_anything_changes(site, tmp_path):
    from ray import serve

    old, new = old_and_new(site)
    save_tokenizer(shutil.copytree(site.folders[1], tmp_path / "words"), 63)
    cases = {
        "Serve has no application named 'chats'. There is chat": ("chats", new, None),
        f"has no model named 'tiny'. It has {MODEL}": (APP, new, "tiny"),
        "nowhere does not exist": (APP, tmp_path / "nowhere", None),
        "intermediate_size": (APP, save_fine_tune(tmp_path / "wide", 0, intermediate_size=512), None),
        "tokenizer": (APP, tmp_path / "words", None),
    }
    for cause, (app, source, model) in cases.items():
        with pytest.raises(ValueError, match=cause) as refusal:
            raywei.rollout(app, source, model=model)
        assert "undone" not in str(refusal.value)
    assert served(site) == old

    @serve.deployment(name="LLMServer:org--other", ray_actor_options={"num_cpus": 0})
    class Plain:
        pass

    serve.run(Plain.bind(), name="plain", route_prefix=None)
    with pytest.raises(ValueError, match=r"add `server_cls: raywei.integrations.vllm.server.LLMServer` to the model"):
        raywei.rollout("plain", new, model="org/other")


def test_a_checkpoint_that_lacks_a_weight_fails_on_the_first_replica(site, tmp_path):
    old = served(site)
    weights = load_file(path := save_fine_tune(tmp_path / "partial", 9) / "model.safetensors")
    save_file({name: weight for name, weight in weights.items() if "layers.1.mlp.down" not in name}, path)
    with site.app.traffic() as responses, pytest.raises(raywei.HostWeightError, match=r"down_proj.* was undone"):
        raywei.rollout(APP, path.parent)
    assert set(responses) == {site.tokens[old]}


@pytest.mark.slow("interrupted rollouts")
def test_a_failure_of_the_second_replica_moves_both_back_and_a_second_rollout_is_kept_out(site):
    old, new = old_and_new(site)
    with site.app.traffic() as responses, concurrent.futures.ThreadPoolExecutor() as pool:
        with site.app.stepping() as next_step:
            rollout = pool.submit(raywei.rollout, APP, new)
            next_step().go_on()
            second = next_step()
            refused = pytest.raises(raywei.HostWeightError, match="Another rollout of chat is running")
            with mock.patch("raywei.rollouts.rollout._LOCK_SECONDS", 0.2), refused:
                raywei.rollout(APP, undo=True)
            second.fail()
        with pytest.raises(raywei.HostWeightError, match=f"fell off the bus.* every replica serves {old}"):
            rollout.result()
    assert set(responses) <= {site.tokens[old], site.tokens[new]}
    assert served(site) == old


@pytest.mark.slow("interrupted rollouts")
def test_the_command_finishes_what_a_killed_one_began_and_a_third_replica_starts_on_it(site):
    old, new = old_and_new(site)
    kill_driver(site.app, site.tokens, old, new, turn=0)
    site.cluster.add("c", num_cpus=2)
    site.app.scale(3)
    site.app.await_replicas(3)
    assert served(site) == new
    report = raywei.rollout(APP, new)
    assert [one.pause_seconds for one in report.replicas] == [None] * 3
    assert "remote_import" in [one.outcome for one in report.replicas]
    assert raywei.rollout(APP, undo=True).source == served(site) == old


def test_a_checkpoint_is_fetched_on_an_engines_other_nodes_and_kept_there_until_the_swap(site, tmp_path):
    """A CPU engine has all its workers on one node, so this stands in for its replica."""

    async def prefetch():
        files, node = CheckpointPrefetch({}), site.cluster.nodes[0]
        assert (await files.open(f"file://{site.folders[2]}", [node.id], 300)).source == f"file://{site.folders[2]}"
        await files.fetch()
        fetched = copies()
        await files.close()
        return fetched

    def copies():
        return [
            len([*folder.glob("raywei-downloads/**/*.safetensors")]) for folder in (tmp_path, site.folder / "cache")
        ]

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)):
        assert (asyncio.run(prefetch()), copies()) == ([1, 1], [0, 0])


@pytest.mark.slow
def test_a_request_to_vllms_own_app_is_held_too(site):
    """With direct streaming, that app is the ingress."""
    old, new = old_and_new(site)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with site.app.stepping() as next_step:
            rollout = pool.submit(raywei.rollout, APP, new)
            step = next_step()
            held = pool.submit(site.app.ask_directly, site.app.deployment.replicas()[0], "complete_natively")
            assert concurrent.futures.wait([held], 3).not_done
            step.fail()
        assert held.result() == site.tokens[old]
        assert "was undone" in str(rollout.exception())


@pytest.mark.slow("interrupted rollouts")
def test_a_replica_that_is_killed_in_mid_swap_is_replaced_on_the_old_weights(site):
    kill_replica(site.app, site.tokens, *old_and_new(site), turn=1)


@pytest.mark.slow
def test_a_replica_that_cannot_get_its_old_weights_back_is_replaced(site):
    old, new = old_and_new(site)
    first, *others = site.app.deployment.replicas()
    with concurrent.futures.ThreadPoolExecutor() as pool, site.app.stepping() as next_step:
        rollout = pool.submit(raywei.rollout, APP, new)
        next_step().fail()
        next_step().fail()
        assert "so Serve replaces it" in str(rollout.exception())
    site.app.await_replicas(len(others) + 1, without=[first.id])
    assert served(site) == old


@pytest.mark.slow
def test_a_redeployment_with_another_model_starts_on_that(site):
    old, new = old_and_new(site)
    raywei.rollout(APP, new)
    site.app.deploy(f"file://{site.folders[[*site.tokens].index(old)]}", 1)
    assert served(site) == old
    with pytest.raises(ValueError, match="has no rollout to undo"):
        raywei.rollout(APP, undo=True)
    newest = raywei.publish("tiny", site.folders[2], keep=1)
    assert [version.number for version in raywei.versions("tiny")] == [newest.number]  # none is held any more
