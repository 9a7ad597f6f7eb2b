"""Who holds which samples. Each function returns the rows of every node, none of them empty."""

import numpy as np

from peerfl.errors import InputError

Rows = list[np.ndarray]


def iid(samples: int, nodes: int, rng: np.random.Generator) -> Rows:
    _require(samples, "training samples", nodes)
    return _rows_by_owner(rng.permutation(samples) % nodes, nodes)


def dirichlet(targets: np.ndarray, beta: float, nodes: int, rng: np.random.Generator) -> Rows:
    """Divides each class among the nodes in shares drawn from Dir(β)."""
    _require(len(targets), "training samples", nodes)
    owners = np.empty(len(targets), np.int64)
    for label in np.unique(targets):
        rows = np.flatnonzero(targets == label)
        counts = rng.multinomial(len(rows), rng.dirichlet(np.full(nodes, beta)))
        owners[rng.permutation(rows)] = np.repeat(np.arange(nodes), counts)
    shards = _rows_by_owner(owners, nodes)

    # Drawing again until no node is empty would never end for a small β and many nodes.
    sizes = np.bincount(owners, minlength=nodes)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        given = rng.integers(sizes[largest])
        shards[empty] = shards[largest][[given]]
        shards[largest] = np.delete(shards[largest], given)
        sizes[largest] -= 1
    return shards


def natural(
    train_users: np.ndarray, test_users: np.ndarray, nodes: int, rng: np.random.Generator
) -> tuple[Rows, Rows]:
    """The training rows and the test rows, with whole users assigned to the nodes in turn."""
    trained, tested = np.unique(train_users), np.unique(test_users)
    _require(len(trained), "users with training samples", nodes)
    both = rng.permutation(np.intersect1d(trained, tested))

    # Users on both sides go first. On each side assigning then continues from the same node,
    # so no node gets a second user before every node has one.
    owner = np.empty(max(trained[-1], tested[-1]) + 1, np.int64)
    for users in (trained, tested):
        order = np.concatenate([both, rng.permutation(np.setdiff1d(users, both))])
        owner[order] = np.arange(len(order)) % nodes

    # A split by user can leave fewer test users than nodes. Nodes then share them.
    tests = _rows_by_owner(owner[test_users], min(nodes, len(tested)))
    trains = _rows_by_owner(owner[train_users], nodes)
    return trains, [tests[rank % len(tests)] for rank in range(nodes)]


def _rows_by_owner(owners: np.ndarray, nodes: int) -> Rows:
    ends = np.cumsum(np.bincount(owners, minlength=nodes))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def _require(count: int, what: str, nodes: int) -> None:
    if count < nodes:
        raise InputError(f"the data has {count} {what}, too few for {nodes} nodes")
