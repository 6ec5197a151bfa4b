"""`curvature` beside PyHessian, on networks trained on scikit-learn's digits."""

import itertools
import statistics
import time
import warnings
from unittest import mock

import numpy as np
import pyhessian
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.datasets import load_digits
from torch import nn

import precond_cli.torch
from tests.benchmarks.harness import Table, race

COUNT = 5
CRITERION = nn.CrossEntropyLoss()


def dense():
    return nn.Sequential(
        nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 10)
    )


def convolutional():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3)),
        *(nn.ReLU(), nn.Flatten(), nn.Linear(512, 200), nn.ReLU(), nn.Linear(200, 10)),
    )


def curvature(folder):
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16).float(), torch.tensor(labels)
    headers = ["parameters", "method", "s", "CPU s", "products", "worst error", "PyHessian / this"]
    table = Table(f"The {COUNT} largest eigenvalues", "model", *headers)
    for build in (dense, convolutional):
        torch.manual_seed(0)
        model = trained(build(), x, y)
        size = sum(parameter.numel() for parameter in model.parameters())
        for row in compare(model, x, y):
            table.row(build.__name__, f"{size:,}", *row)


def trained(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for rows in torch.randint(len(x), (300, 64)):
        optimizer.zero_grad()
        CRITERION(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model


def compare(model, x, y):
    def ours(**options):
        found = precond_cli.torch.curvature(
            lambda: CRITERION(model(x), y), model.parameters(), count=COUNT, **options
        )
        return found.largest, found.products

    seeds = itertools.count()

    def theirs():
        torch.manual_seed(next(seeds))
        model.zero_grad()
        product = mock.Mock(wraps=pyhessian.utils.hessian_vector_product)
        names = pyhessian.hessian.eigenvalues.__globals__
        with mock.patch.dict(names, hessian_vector_product=product), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of its backward(create_graph=True).
            peer = pyhessian.hessian(model, CRITERION, data=(x, y), cuda=False)
            values, _ = peer.eigenvalues(top_n=COUNT)
        return values, product.call_count

    contenders = {"PyHessian": theirs, "largest_only": lambda: ours(largest_only=True)}
    runs = {name: [] for name in (*contenders, "everything")}

    def recorded(name, contender):
        def run():
            start = time.process_time()
            values, products = contender()
            runs[name].append((time.process_time() - start, products, values))

        return run

    truth = in_float64(model, x, y)
    times = race({name: recorded(name, each) for name, each in contenders.items()}, repeats=5)
    times |= race({"everything": recorded("everything", ours)}, repeats=1)
    for name, seconds in times.items():
        cpu_seconds, products, values = zip(*runs[name], strict=True)
        errors = abs(np.sort(values) / truth - 1).max(axis=1)
        medians = statistics.median(cpu_seconds), statistics.median(products), np.median(errors)
        yield name, seconds, *medians, times["PyHessian"] / seconds


def in_float64(model, x, y):
    """The largest eigenvalues, rising, from ARPACK."""
    weights = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    inputs = list(weights.values())
    loss = CRITERION(torch.func.functional_call(model, weights, x.double()), y)
    gradient = torch.cat([g.ravel() for g in torch.autograd.grad(loss, inputs, create_graph=True)])

    def product(v):
        parts = torch.autograd.grad(gradient, inputs, torch.tensor(v), retain_graph=True)
        return torch.cat([part.ravel() for part in parts]).numpy()

    H = LinearOperator((len(gradient),) * 2, product, dtype=float)
    return np.sort(eigsh(H, COUNT, which="LA", tol=1e-9, return_eigenvectors=False))
