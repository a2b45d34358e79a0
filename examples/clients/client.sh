#!/usr/bin/env bash
# One episode against `backstory serve`, with curl and jq: client.sh [URL]
# The env is a stand-in with two observed numbers, in which action 1 earns 1.
set -euo pipefail
url=${1:-http://127.0.0.1:9900}

call() {
  # Every call is safe to repeat, so curl may retry. The token stays off the command line.
  curl --silent --show-error --fail-with-body --retry 8 --max-time 30 \
    --header @<(printf 'Authorization: Bearer %s\n' "${BACKSTORY_TOKEN:-none}") \
    --header 'Content-Type: application/json' --data "$2" "$url/v1/$1" | jq --slurp '.[-1]'
}

episode=$(call start_episode "{\"request_id\": \"curl-$$-$RANDOM\"}" | jq .episode_id)
reward=0
for step in 0 1 2 3 4; do
  action=$(call get_action "{\"episode_id\": $episode, \"step\": $step,
    \"observation\": [0.$step, 0], \"reward\": $reward}" | jq .action)
  echo "step $step: action $action"
  reward=$action
done
call end_episode "{\"episode_id\": $episode, \"step\": 5,
  \"observation\": [0.5, 0], \"reward\": $reward, \"truncated\": true}" | jq --compact-output .
