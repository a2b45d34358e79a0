"""Uploads are untrusted: each way of spoiling one is refused, and the true one still counts."""

import copy

import numpy as np
import pytest
from served import PATIENCE, on_a_thread, play, seen, until

from backstory import ACER
from backstory.client import Client, RequestError


def put(group, name, index, value):
    def spoil(message):
        message[group][name][index] = value

    return spoil


def change(group, name, function):
    return lambda message: message[group].__setitem__(name, function(message[group][name]))


SPOILS = [
    ("does not lie in", put("outputs", "action", 1, 3)),
    ("does not lie in", put("outputs", "action", 1, -1)),
    ("does not lie in", put("outputs", "action", 1, 0.5)),
    ("rules out", put("outputs", "action", 1, 2)),
    ("reward is NaN", put("outputs", "reward", 0, np.nan)),
    ("value is NaN", put("outputs", "value", 0, np.inf)),
    ("discounted is NaN", put("outputs", "discounted", 0, 1e300)),
    ("log_prob", put("outputs", "log_prob", 0, -500)),
    ("log_prob", put("outputs", "log_prob", 0, 1)),
    ("probabilities", put("outputs", "behaviour", 0, [0, 0, 1])),
    ("version", put("outputs", "version", slice(None), 7)),
    ("version", put("outputs", "version", 0, -1)),
    ("NaN or infinite", put("inputs", "obs.place", (-1, 0, 0), np.nan)),
    ("lies outside", put("inputs", "obs.token", (2, 0), 4)),
    ("allows no action", put("inputs", "obs.action_mask", 2, 0)),
    ("prev_action", put("inputs", "prev_action", 0, 1)),
    ("prev_action", put("inputs", "prev_action", 1, np.nan)),
    ("prev_action", put("inputs", "prev_action", -1, 99)),
    ("prev_reward", put("inputs", "prev_reward", 1, np.inf)),
    ("the state", put("state", 0, 0, np.nan)),
    ("state.1", change("state", 1, lambda part: part[:, :, :1])),
    ("state should hold", lambda message: message["state"].pop()),
    ("state_rows", lambda message: message.update(state_rows=np.array([0, 99]))),
    ("state_rows", lambda message: message.update(state_rows=None)),
    ("inputs.obs.place", change("inputs", "obs.place", lambda column: column[:-1])),
    ("inputs.obs.token", change("inputs", "obs.token", lambda column: column.astype(float))),
    ("outputs.action", change("outputs", "action", lambda column: column.tolist())),
    ("outputs.reward", change("outputs", "reward", lambda column: column[:1])),
    ("outputs should hold", lambda message: message["outputs"].pop("behaviour")),
    ("inputs should hold", lambda message: message["inputs"].update(more=np.zeros(7))),
    ("at step 0", lambda message: message.update(step=4)),
]


def observe(step):
    return {"place": seen(step), "token": step % 4, "action_mask": [1, 1, 0]}


def test_spoilt_fragments_never_reach_the_learner(tmp_path):
    settings = ACER(
        observation_space="Dict(place=Box(-1,1,(2,)),token=Discrete(4),action_mask=MultiBinary(3))",
        action_space="Discrete(3)",
        prev_action=True,
        prev_reward=True,
        frame_stack=2,
        seq_len=4,
        num_envs=1,
        rollout_len=6,
        threads=1,
        report_steps=0,
    )
    with on_a_thread(settings, tmp_path) as server:
        client = Client(server.url, "local", timeout_seconds=PATIENCE)
        episode, _ = play(client, 6, end=False, observe=observe)
        call = client._server.call

        def spoiling(route, message):
            for cause, spoil in SPOILS:
                spoil(spoilt := copy.deepcopy(message))
                with pytest.raises(RequestError, match=rf"{cause}.*HTTP 4"):
                    call(route, spoilt)
            raise RequestError("the true one was lost")

        client._server.call = spoiling
        with pytest.raises(RequestError, match="the true one"):
            client.end_episode(episode, observe(6))
        assert server.status()["received_steps"] == 0
        client._server.call = call
        client.end_episode(episode, observe(6))
        until(lambda: server.status()["report"].get("updates") == 1)
    assert server.episodes() == [(6, 6)]
