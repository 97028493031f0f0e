"""Time examples/kernels on numba_fast against eager torch: python benchmarks/kernel_examples.py

Each ratio is torch's time over ours, as the median of interleaved rounds. The run fails if the results
differ, or if a ratio is not above 1.
"""

import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import opdock as od

THREADS = 2
ROUNDS = 9
PAUSE_SECONDS = 0.02
EXAMPLES = Path(__file__).parents[1] / "examples/kernels"
RANDOM = np.random.default_rng(0)


class Job(NamedTuple):
    """One piece of work, done in two ways. Each returns its results."""

    name: str
    ours: Callable[[], list[od.Tensor]]
    torchs: Callable[[], list[Any]]


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def normal(*shape: int) -> np.ndarray[Any, Any]:
    return RANDOM.standard_normal(shape, np.float32)


def cross_entropy_job(dev: od.Device, ours: Any, rows: int, classes: int, with_gradient: bool) -> Job:
    arrays = 3 * normal(rows, classes), RANDOM.integers(0, classes, rows)
    tensors, (logits, labels) = [*map(dev.tensor, arrays)], map(torch.tensor, arrays)
    logits.requires_grad_(with_gradient)

    def in_opdock() -> list[od.Tensor]:
        gradients = [dev.empty((rows, classes))] if with_gradient else []
        return [ours(dev, *tensors, *gradients), *gradients]

    def in_torch() -> list[Any]:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return [losses.detach(), *(torch.autograd.grad(losses.sum(), logits) if with_gradient else ())]

    return Job(f"cross-entropy{' and gradient' * with_gradient}, {rows} x {classes}", in_opdock, in_torch)


def torch_scan(x: Any, delta: Any, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Advance token by token, in place. That stays in the cache, unlike a tensor of all the decays."""
    step, rates = functional.softplus(delta)[:, :, None], a.T.contiguous()
    driven, state, outputs = step * x[:, :, None], x.new_zeros(len(x), *rates.shape), []
    tokens = (each.unbind(1) for each in (step, driven, b[..., None], c[:, :, None]))
    for step_t, driven_t, b_t, c_t in zip(*tokens, strict=True):
        state.mul_((step_t * rates).exp_()).addcmul_(driven_t, b_t)
        outputs.append(torch.bmm(c_t, state))
    return [torch.cat(outputs, dim=1).addcmul_(x, d)]


def scan_job(dev: od.Device, ours: Any, batch: int, length: int, channels: int, states: int) -> Job:
    x, delta = normal(2, batch, length, channels)
    a = -np.tile(np.arange(1, states + 1, dtype=np.float32), (channels, 1))  # Mamba starts from these
    arrays = x, delta - 4, a, *normal(2, batch, length, states), normal(channels)
    tensors, torchs = [*map(dev.tensor, arrays)], [*map(torch.tensor, arrays)]
    name = f"selective scan, {batch} x {length} x {channels}, {states} states"
    return Job(name, lambda: [ours(*tensors)], lambda: torch_scan(*torchs))


def torch_decode(q: Any, k: Any, v: Any, keys: Any, values: Any, table: Any, lengths: Any) -> list[Any]:
    """Copy each sequence's pages together, with no padding, for torch's fused attention."""
    _, kv_heads, page_size, depth = keys.shape
    last_pages, slots = table[torch.arange(len(q)), (lengths - 1) // page_size], (lengths - 1) % page_size
    keys[last_pages, :, slots], values[last_pages, :, slots] = k, v
    outputs, heads = [], torch.arange(kv_heads)[:, None]
    for query, pages, length in zip(q, table, lengths.tolist(), strict=True):
        rows = (pages[: -(-length // page_size)] * kv_heads + heads).flatten()
        own = (pool.flatten(0, 1).index_select(0, rows) for pool in (keys, values))
        tokens = (each.view(1, kv_heads, -1, depth)[:, :, :length] for each in own)
        # The heads that share their keys act as one head's queries, so that no key is repeated.
        outputs.append(functional.scaled_dot_product_attention(query.view(1, kv_heads, -1, depth), *tokens))
    return [torch.cat(outputs).view(q.shape)]


def decode_job(
    dev: od.Device, ours: Any, batch: int, longest: int, heads: int, kv_heads: int, depth: int
) -> Job:
    page_size = 16
    pages = batch * longest // page_size
    new_tokens = normal(batch, heads, depth), *normal(2, batch, kv_heads, depth)
    places = RANDOM.permutation(pages).reshape(batch, -1), RANDOM.integers(longest // 8, longest, batch)
    arrays = *new_tokens, *normal(2, pages, kv_heads, page_size, depth), *places
    (q, k, v, keys, values, table, lengths), torchs = map(dev.tensor, arrays), [*map(torch.tensor, arrays)]

    def in_opdock() -> list[od.Tensor]:
        ours["write_page"](keys, k, table, lengths)
        ours["write_page"](values, v, table, lengths)
        return [ours["paged_attention"](q, keys, values, table, lengths)]

    name = f"paged attention, {batch} x up to {longest}, {heads}/{kv_heads} heads of {depth}"
    return Job(name, in_opdock, lambda: torch_decode(*torchs))


def jobs(dev: od.Device) -> Iterator[Job]:
    ours = example("cross_entropy")["cross_entropy"]
    for rows, classes in [(512, 50_257), (4096, 1000)]:
        for with_gradient in (False, True):
            yield cross_entropy_job(dev, ours, rows, classes, with_gradient)
    ours = example("selective_scan")["selective_scan"]
    yield scan_job(dev, ours, 1, 1024, 1536, 16)
    yield scan_job(dev, ours, 8, 256, 2048, 16)
    ours = example("paged_attention")
    yield decode_job(dev, ours, 16, 2048, 32, 8, 128)
    yield decode_job(dev, ours, 32, 512, 12, 12, 64)


def seconds(dev: od.Device, run: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)  # the other side's threads spin for a while after their work
    start = time.perf_counter()
    run()
    dev.synchronize()
    return time.perf_counter() - start


def main() -> None:
    os.environ["OPDOCK_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)
    slower = []
    with od.open("numba_fast", fallback="error") as dev:
        print(f"{'':<56}{'ours, ms':>10}{'torch, ms':>11}{'ratio':>7}")
        for job in jobs(dev):
            for got, wanted in zip(job.ours(), job.torchs(), strict=True):
                np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-4, 1e-5, err_msg=job.name)
            rounds = [(seconds(dev, job.ours), seconds(dev, job.torchs)) for _ in range(ROUNDS)]
            ours, torchs = 1e3 * np.median(rounds, axis=0)
            ratio = statistics.median(their_time / our_time for our_time, their_time in rounds)
            print(f"{job.name:<56}{ours:>10.1f}{torchs:>11.1f}{ratio:>7.2f}")
            slower += [job.name] if ratio <= 1 else []
    if slower:
        sys.exit(f"not faster than torch: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
