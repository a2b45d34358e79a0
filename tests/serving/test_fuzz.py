"""The API, fuzzed from its own schema."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

schemathesis = pytest.importorskip("schemathesis")
ROUTES = ["start_episode", "get_action", "log_action", "end_episode", "weights", "fragments"]


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", timeout=200)


def test_every_route_is_described(schema):
    described = {*ROUTES, "health", "info", "status"}
    assert schema.raw_schema["paths"].keys() == {f"/v1/{route}" for route in described}


@pytest.mark.parametrize("mode", ["positive", "negative"])
@pytest.mark.parametrize("route", ROUTES)
def test_no_request_is_a_server_error(server, client, schema, route, mode):
    operation = schema[f"/v1/{route}"]["POST"]
    cases = operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode))

    @settings(
        max_examples=25,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.booleans())
    def call(case, in_a_live_episode):
        # A random id would stop nearly every call at the door.
        if in_a_live_episode and isinstance(case.body, dict) and "step" in case.body:
            episode = client.start_episode()
            client.get_action(episode, [0, 0])
            case.body = {**case.body, "episode_id": episode, "step": 1}
        assert case.call(timeout=200).status_code < 500

    call()
    assert server.send("health") == (200, {"status": "ok"})
    server.status()
