"""From a float network to 2-bit weights and activations in C. `python few_bits.py 1` is binary."""

import sys

import numpy as np
import torch
from data import digits
from torch import nn

import qir

BATCH = 50


def images(count, seed):
    x, y = digits(count, seed)
    return torch.from_numpy(x).permute(0, 3, 1, 2).float(), torch.from_numpy(y)


def train(module, x, y, epochs, rate):
    """An ordinary loop, which serves for the float module and for the quantized one."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def main(bits=2, samples=6000, epochs=4):
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = images(samples, seed=1), images(samples // 3, seed=0)

    def score(run):
        with torch.no_grad():
            return 100 * np.mean(np.asarray(run(test_x)).argmax(1) == test_y.numpy())

    net = nn.Sequential(
        block(1, 16), block(16, 32), block(32, 32), nn.Flatten(), nn.Linear(512, 10)
    )
    train(net, x / 255, y, epochs, 1e-2)
    graph = qir.load(net.eval(), (x[:1],), scale=1 / 255, input_range=(0, 255))
    scores = {"float": score(qir.build(graph))}

    module = qir.trainable(graph, calib=x[:256], weights=bits, activations=bits)
    scores["rounded"] = score(module)
    train(module, x, y, epochs, 1e-2)
    scores["trained"] = score(module)

    program = qir.compile(qir.load(module), "fold,fixpoint")
    scores["in C"] = score(qir.build(program, "c"))
    print(", ".join(f"{name} {value:.2f}%" for name, value in scores.items()))
    return scores, program


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
