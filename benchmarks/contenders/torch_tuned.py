"""Seconds for one step of one member in a hand-tuned loop, one process a core. Arguments: DATA.npz STEPS DTYPE CORES

The work is shared evenly, as if five members could be divided over the cores without a remainder.
"""

import itertools
import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

import torch
from torch_model import Classic, load_batches

steps, cores = int(sys.argv[2]), int(sys.argv[4])


def run_worker(barrier: Barrier) -> None:
    torch.set_num_threads(1)
    model = Classic()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    data = itertools.cycle(load_batches(sys.argv[1], steps))
    for count in (5, 5 * steps // cores):
        for images, labels in itertools.islice(data, count):
            with torch.autocast("cpu", torch.bfloat16, enabled=sys.argv[3] == "bfloat16"):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        barrier.wait()


if __name__ == "__main__":
    barrier = multiprocessing.Barrier(cores + 1)
    for _ in range(cores):
        multiprocessing.Process(target=run_worker, args=(barrier,)).start()
    barrier.wait(120)
    start_time = time.perf_counter()
    barrier.wait()
    print((time.perf_counter() - start_time) / (5 * steps))
