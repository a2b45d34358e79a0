// Plays CartPole without velocities against `backstory serve stateless-cartpole`.
// Needs Node 18 or later and nothing else: node client.mjs [URL] [EPISODES]
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [url = "http://127.0.0.1:9900", episodes = "10"] = process.argv.slice(2);
const headers = { "Content-Type": "application/json" };
if (process.env.BACKSTORY_TOKEN) headers.Authorization = `Bearer ${process.env.BACKSTORY_TOKEN}`;

// Every call is safe to repeat: after a lost reply, a stall (408) or a full queue (429).
async function call(route, message) {
  for (let attempt = 0; ; attempt++) {
    let status, reply;
    try {
      const request = { method: "POST", headers, body: JSON.stringify(message) };
      const signal = AbortSignal.timeout(30_000);
      const response = await fetch(`${url}/v1/${route}`, { ...request, signal });
      [status, reply] = [response.status, await response.json()];
    } catch (error) {
      [status, reply] = [408, error];
    }
    if (status === 200) return reply;
    if (attempt === 8 || ![408, 429].includes(status)) throw new Error(`${route}: ${reply.message}`);
    await sleep(50 * 2 ** attempt);
  }
}

function move([x, speed, angle, spin], action) {
  const [sin, cos] = [Math.sin(angle), Math.cos(angle)];
  const push = ((action ? 10 : -10) + 0.05 * spin ** 2 * sin) / 1.1;
  const turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - (0.1 * cos ** 2) / 1.1));
  const gain = push - (0.05 * turn * cos) / 1.1;
  return [x + 0.02 * speed, speed + 0.02 * gain, angle + 0.02 * spin, spin + 0.02 * turn];
}

for (let played = 0; played < Number(episodes); played++) {
  const { episode_id } = await call("start_episode", { request_id: randomUUID() });
  let state = Array.from({ length: 4 }, () => Math.random() / 10 - 0.05);
  for (let step = 0; ; step++) {
    // `reward` is what the previous action earned.
    const message = { episode_id, step, observation: [state[0], state[2]], reward: step ? 1 : 0 };
    const fell = Math.abs(state[0]) > 2.4 || Math.abs(state[2]) > Math.PI / 15;
    if (fell || step === 500) {
      await call("end_episode", { ...message, truncated: !fell });
      console.log(`return ${step}`);
      break;
    }
    state = move(state, (await call("get_action", message)).action);
  }
}
