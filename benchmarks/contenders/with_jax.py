"""PPO with an LSTM, env included, in one `jax.jit`.

Sequences have a fixed length and start from stored states; an episode's end inside one resets the
state by a mask. The encoder, the input projection and the heads are outside the scan over time.
It keeps no observation or reward statistics, which is less work.
"""

import jax
import jax.numpy as jnp
import optax
from common import answer, per_second, workload

GAMMA, LAMBDA, CLIP, VALUE_COEF = 0.99, 0.95, 0.2, 0.5


def step_cartpole(physics, age, action, key):
    _, speed, angle, spin = physics.T
    push = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (
        0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1)
    )
    physics += 0.02 * jnp.stack([speed, push - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], 1)
    done = (jnp.abs(physics[:, 0]) > 2.4) | (jnp.abs(physics[:, 2]) > 0.2094) | (age >= 499)
    fresh = jax.random.uniform(key, physics.shape, minval=-0.05, maxval=0.05)
    return jnp.where(done[:, None], fresh, physics), jnp.where(done, 0, age + 1), done


def project(p, observation):
    return jnp.tanh(observation @ p["encoder"] + p["encoder_bias"]) @ p["input"] + p["gate_bias"]


def cell(p, state, projected, first):
    h, c = (jnp.where(first[:, None], 0.0, part) for part in state)
    i, f, g, o = jnp.split(projected + h @ p["state"], 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def heads(p, h):
    out = h @ p["heads"] + p["head_bias"]
    return jax.nn.log_softmax(out[..., :2]), out[..., 2]


def chosen(log_probs, action):
    return jnp.where(action == 1, log_probs[..., 1], log_probs[..., 0])


def loss(p, batch):
    state, observation, first, action, old_log_prob, advantage, target = batch
    inputs = (project(p, observation), first)
    log_probs, value = heads(p, jax.lax.scan(lambda s, x: cell(p, s, *x), state, inputs)[1])
    ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return VALUE_COEF * jnp.mean((value - target) ** 2) - gain.mean()


def collect(p, live, key, w):
    """Each result is [pieces, seq_len, envs, ...]; the states are those before each piece."""

    def act(live, key):
        physics, age, first, state = live
        action_key, env_key = jax.random.split(key)
        observation = physics[:, ::2] * jnp.array([1.0, 10.0])
        state, h = cell(p, state, project(p, observation), first)
        log_probs, value = heads(p, h)
        action = jax.random.categorical(action_key, log_probs)
        physics, age, done = step_cartpole(physics, age, action, env_key)
        record = (observation, first, action, chosen(log_probs, action), value, done)
        return (physics, age, done, state), record

    def piece(live, keys):
        after, records = jax.lax.scan(act, live, keys)
        return after, (live[3], records)

    keys = jax.random.split(key, (w["rollout_len"] // w["seq_len"], w["seq_len"]))
    live, (states, records) = jax.lax.scan(piece, live, keys)
    return live, states, records, act(live, key)[1][4]


def advantages(value, done, last_value):
    def back(later, now):
        going_on = GAMMA * (1 - now[1])
        advantage = 0.05 + going_on * (later[1] + LAMBDA * later[0]) - now[0]
        return (advantage, now[0]), advantage

    steps = [column.reshape(-1, len(last_value)) for column in (value, done)]
    start = (jnp.zeros_like(last_value), last_value)
    return jax.lax.scan(back, start, steps, reverse=True)[1].reshape(value.shape)


def main(w):
    width, envs, key = w["width"], w["num_envs"], jax.random.key(0)
    shapes = {"encoder": (2, width), "input": (width, 4 * width), "state": (width, 4 * width)}
    keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
    p = {name: jax.nn.initializers.orthogonal()(keys[name], s) for name, s in shapes.items()}
    p |= {"heads": 0.01 * jax.random.normal(key, (width, 3)), "head_bias": jnp.zeros(3)}
    p |= {"encoder_bias": jnp.zeros(width), "gate_bias": jnp.zeros(4 * width)}
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(w["lr"], eps=1e-5))
    minibatches = envs * w["rollout_len"] // w["minibatch_steps"]

    def iteration(carry, _):
        p, moments, live, key = carry
        key, act_key, deal_key = jax.random.split(key, 3)
        live, states, (*seen, value, done), last_value = collect(p, live, act_key, w)
        advantage = advantages(value, done, last_value)
        standard = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        columns = [
            c.swapaxes(0, 1).reshape(w["seq_len"], -1, *c.shape[3:])
            for c in (*seen, standard, advantage + value)
        ]
        states = [part.reshape(-1, width) for part in states]

        def update(carry, index):
            p, moments = carry
            batch = (tuple(part[index] for part in states), *(c[:, index] for c in columns))
            changes, moments = optimizer.update(jax.grad(loss)(p, batch), moments)
            return (optax.apply_updates(p, changes), moments), None

        shuffle = jax.vmap(lambda key: jax.random.permutation(key, len(states[0])))
        deals = shuffle(jax.random.split(deal_key, w["epochs"]))
        deals = deals.reshape(w["epochs"] * minibatches, -1)
        return (*jax.lax.scan(update, (p, moments), deals)[0], live, key), done.sum()

    run = jax.jit(lambda carry: jax.lax.scan(iteration, carry, length=w["iterations"]))
    state = (jnp.zeros((envs, width)),) * 2
    live = (jnp.zeros((envs, 4)), jnp.zeros(envs, jnp.int32), jnp.ones(envs, bool), state)
    carry = (p, optimizer.init(p), live, key)

    def train():
        nonlocal carry
        carry, _ = jax.block_until_ready(run(carry))
        return w["iterations"] * envs * w["rollout_len"]

    answer(per_second(train))


if __name__ == "__main__":
    main(workload())
