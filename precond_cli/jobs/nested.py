"""A Hessian that is saved as a block for each pair of parameters, and its gradient in parts.

For the parameters a and b, autodiff gives the arrays a/a, a/b, b/a and b/b, and the shape of a/b is
a's followed by b's. A parameter's own name may be a path, and all may lie in a group.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from precond_cli.errors import InputError, parameter
from precond_cli.formats.base import StoredArray, label_of
from precond_cli.formats.storage.arrays import MemoryArray, element_in_memory
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.classify.matrix import MOST_SKEW, NOISE_OF_SINGLES, skew_share

Path = tuple[str, ...]
Shape = tuple[int, ...]
Leaves = dict[Path, StoredArray]
_EITHER_WAY = f"{parameter('layout')} autodiff joins them, and {parameter('layout')} stack does not"


class Joined(MemoryArray):
    """One array that is made of several, when its values are wanted."""

    def __init__(
        self,
        group: Path,
        parts: Sequence[StoredArray],
        shape: Shape,
        join: Callable[[], FloatArray],
    ) -> None:
        coarsest = max(parts, key=lambda part: part.rounding)
        dtype = np.result_type(*{part.dtype for part in parts})
        element = element_in_memory(coarsest)._replace(stored=dtype, dtype=dtype)
        super().__init__(shape, element, join)
        self.parts = parts
        self.path = parts[0].path
        self.name = "/".join(group) or None
        self.files = tuple(dict.fromkeys(file for part in parts for file in part.files))


class NestedHessian(Joined):
    """The `leading` axes, which vmap adds to every block, make it a stack."""

    def __init__(
        self, group: Path, blocks: Leaves, leading: Shape, parameters: dict[Path, Shape]
    ) -> None:
        self.leading = leading
        self.parameters = parameters
        self._blocks = blocks
        size = sum(map(math.prod, parameters.values()))
        super().__init__(group, list(blocks.values()), (*leading, size, size), self._whole)

    def block(self, row: Path, column: Path) -> FloatArray:
        sides = math.prod(self.parameters[row]), math.prod(self.parameters[column])
        return self._blocks[row + column].read().reshape(*self.leading, *sides)

    def _whole(self) -> FloatArray:
        keys = self.parameters
        return np.block([[self.block(row, column) for column in keys] for row in keys])


def with_blocks_joined(arrays: Sequence[StoredArray], layout: str | None) -> list[StoredArray]:
    """A container's arrays, with one Hessian in the place of each set of blocks."""
    if layout == "stack":
        return list(arrays)
    return _replacing_parts(arrays, list(_nested_in((), _leaves(arrays), is_told=bool(layout))))


def with_parts_joined(
    arrays: Sequence[StoredArray], hessians: Sequence[StoredArray]
) -> list[StoredArray]:
    """A container's arrays, with one gradient in the place of each set of its parts."""
    leaves = _leaves(arrays)
    nested = [H for H in hessians if isinstance(H, NestedHessian)]
    alike = {(H.leading, *H.parameters.items()): H for H in nested}
    gradients = [gradient for H in alike.values() for gradient in _by_name(leaves, H)]
    if not gradients and len(hessians) == 1:
        gradients = list(_by_position(leaves, hessians[0]))
    return _replacing_parts(arrays, gradients)


def _leaves(arrays: Sequence[StoredArray]) -> Leaves:
    return {tuple(array.name.strip("/").split("/")): array for array in arrays if array.name}


def _replacing_parts(arrays: Sequence[StoredArray], joined: Sequence[Joined]) -> list[StoredArray]:
    wholes = {part: whole for whole in joined for part in whole.parts}
    return list(dict.fromkeys(wholes.get(array, array) for array in arrays))


def _nested_in(group: Path, leaves: Leaves, *, is_told: bool) -> Iterator[NestedHessian]:
    """The leaves' paths start at this group."""
    found = _as_blocks(group, leaves, is_told=is_told)
    if found:
        yield found
    taken = set(found.parts) if found else set()
    subgroups: dict[str, Leaves] = defaultdict(dict)
    for path, array in leaves.items():
        if len(path) > 2 and array not in taken:
            subgroups[path[0]][path[1:]] = array
    for name, inner in subgroups.items():
        yield from _nested_in((*group, name), inner, is_told=is_told)


def _as_blocks(group: Path, leaves: Leaves, *, is_told: bool) -> NestedHessian | None:
    keys = [path[: len(path) // 2] for path in leaves if path == 2 * path[: len(path) // 2]]
    if all(len(key) == 1 and key[0].isdecimal() for key in keys):
        keys.sort(key=lambda key: int(key[0]))  # HDF5 lists 10 before 2.
    if len(keys) < 2 or len(keys) ** 2 > 4 * len(leaves):
        return None
    pairs = {row + column: (row, column) for row, column in product(keys, keys)}
    blocks = {path: leaves[path] for path in pairs if path in leaves}
    if len(blocks) == len(keys):  # Only a diagonal, such as one Hessian for each layer.
        return None
    for path, key in product(leaves.keys() - pairs.keys(), keys):
        if key in (path[: len(key)], path[-len(key) :]) and len(path) > len(key):
            return None  # The rows or columns go on, as in a table of runs and steps.
    for count in range(len(leaves[2 * keys[0]].shape) + 1):
        leading = leaves[2 * keys[0]].shape[:count]
        parameters = {key: _first_half(leaves[2 * key].shape[count:]) for key in keys}
        wanted = {path: leading + parameters[a] + parameters[b] for path, (a, b) in pairs.items()}
        if all(block.shape == wanted[path] for path, block in blocks.items()):
            break
    else:
        return None
    H = NestedHessian(group, blocks, leading, parameters)
    if missing := [path for path in pairs if path not in blocks]:
        cause = f"these look like the blocks of one Hessian, but {'/'.join(missing[0])} is missing"
        hint = f"save every block; {parameter('layout')} stack takes each array by itself"
        raise InputError(cause, where=H.label, hint=hint)
    return H if is_told or len(set(parameters.values())) > 1 or _is_one_matrix(H) else None


def _first_half(shape: Shape) -> Shape:
    return shape[: len(shape) // 2]


def _is_one_matrix(H: NestedHessian) -> bool:
    """Blocks of one shape could also be separate Hessians, unless a/b mirrors b/a."""
    skew = skew_share(np.nan_to_num(H.read().astype(float), posinf=0, neginf=0)).max()
    if skew <= max(NOISE_OF_SINGLES, 4 * H.rounding):
        return True
    if skew > MOST_SKEW:
        return False
    blocks = (H.block(*pair).astype(float) for pair in product(H.parameters, repeat=2))
    if any(skew_share(block).max() > MOST_SKEW for block in blocks):
        return True
    cause = "these could be the blocks of one Hessian, or separate Hessians"
    raise InputError(cause, where=H.label, hint=_EITHER_WAY)


def _by_name(leaves: Leaves, H: NestedHessian) -> Iterator[Joined]:
    """The groups that hold a part for each of this Hessian's parameters."""
    first = next(iter(H.parameters))
    for group in [path[: -len(first)] for path in leaves if path[-len(first) :] == first]:
        parts = [leaves[group + key] for key in H.parameters if group + key in leaves]
        if [part.shape for part in parts] == [H.leading + s for s in H.parameters.values()]:
            yield _gradient(group, parts, H.leading)


def _by_position(leaves: Leaves, H: StoredArray) -> Iterator[Joined]:
    """The parts of a tuple, for a lone Hessian that is whole or has names of its own."""
    if len(leaves) < 2 or len(H.shape) > 2:
        return
    if sum(math.prod(part.shape) for part in leaves.values()) != H.shape[-1]:
        return
    group = next(iter(leaves))[:-1]
    paths = [(*group, str(position)) for position in range(len(leaves))]
    parts = [leaves[path] for path in paths if path in leaves]
    fits = len(parts) == len(leaves)
    if isinstance(H, NestedHessian):
        fits = fits and [part.shape for part in parts] == list(H.parameters.values())
    if not fits:
        raise InputError(
            "it is not clear which rows of the Hessian each part of the gradient goes with",
            where=label_of(next(iter(leaves.values())).path, "/".join(group) or None),
            hint="give the parts the blocks' names, or save them as a tuple in the Hessian's order",
        )
    yield _gradient(group, parts, leading=())


def _gradient(group: Path, parts: Sequence[StoredArray], leading: Shape) -> Joined:
    def join() -> FloatArray:
        return np.concatenate([part.read().reshape(*leading, -1) for part in parts], axis=-1)

    size = sum(math.prod(part.shape[len(leading) :]) for part in parts)
    return Joined(group, parts, (*leading, size), join)
