"""`HostTables`: streams each batch's rows to the device, and the trained rows back.

One thread reads and writes the host's arrays, in the order in which it is asked to. A batch that is
fetched ahead therefore lacks exactly the steps that were put after it was asked for. The device
still has those steps' results, and copies their rows over the stale ones.
"""

import atexit
import collections
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_embag._base.promotion import canonical
from jax_embag._base.types import Array, HostArray, PyTree
from jax_embag._host import arguments, renumbering
from jax_embag._host.row_store import Rows, RowStore
from jax_embag._validation.scalars import integer
from jax_embag.optim._checks import as_transformation


class _Working(NamedTuple):
    """The leaves of `(tables, state)` on the device, and the rows that they hold."""

    rows: Rows
    arrays: list[Array]


class _Request(NamedTuple):
    """A batch that is being fetched. `puts` is the number of steps that its rows have."""

    batch: tuple[PyTree, Any]
    puts: int
    fetched: Future[tuple[_Working, PyTree]]


@dataclasses.dataclass(eq=False)
class _Stream:
    """A stream that is open.

    Attributes:
        recent: the results of the latest steps, as many as it fetches ahead.
        given: the rows of the batch that it has given out, until those are put.
    """

    recent: collections.deque[_Working]
    given: Rows | None = None
    has_unsaved_steps: bool = False


class HostTables:
    """Trains tables that stay on the host. Pad with negative ids, and not with a `padding_idx`.

    The reason is that the step sees renumbered ids. For each batch, `stream` gives it a *working
    table* with that batch's rows, and `put` takes the result back. The result is that of training
    the whole tables on the device with sparse gradients, except that stochastic rounding and noise
    draw other numbers.

    Args:
        params: `{name: [V, D]}`; NumPy or memory-mapped arrays, which are updated in place.
        tx: the optimizer that the step applies to these tables. It must be one that `lazy` accepts.
        max_rows: the most distinct ids that a batch has for a table; a number, or a dict by table.
        device: where the step runs, by default on JAX's default device.
        directory: where to keep the optimizer's state, in memory-mapped files. If it has a state
            already, training resumes from that. By default the state is in memory.

    Raises:
        ValueError: if `tx` mixes rows or its state names rows, or if the directory's state is torn
            or belongs to other tables.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import optax
        >>> import jax_embag as je
        >>> table, tx = np.zeros((1000, 1), np.float32), je.optim.sgd(1.0)
        >>> @jax.jit(donate_argnums=(0, 1))
        ... def step(params, state, ids):
        ...     grads = je.sparse_grad(lambda p: p["item"][ids["item"]].sum())(params)
        ...     updates, state = tx.update(grads, state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> host = je.HostTables({"item": table}, tx, max_rows=2)
        >>> for params, state, ids, _ in host.stream([({"item": [7, 999]}, None)] * 3):
        ...     host.put(*step(params, state, ids))
        >>> print(table[[7, 8, 999], 0])
        [-3.  0. -3.]
    """

    def __init__(
        self,
        params: Mapping[str, HostArray],
        tx: optax.GradientTransformation,
        *,
        max_rows: int | Mapping[str, int],
        device: Any = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._tables = arguments.checked_tables(params)
        self._heights = {name: len(table) for name, table in self._tables.items()}
        self._max_rows = arguments.checked_limits(max_rows, self._heights)
        # The last row is never a batch's, so that `table[-1]` reads zeros for padding.
        self._lengths = {name: count + 1 for name, count in self._max_rows.items()}
        if not isinstance(device, jax.Device | None):
            raise TypeError(f"device must be one of jax.devices(), but got {device!r}.")
        self._device = device or next(iter(jnp.zeros(()).devices()))
        self._x64 = canonical(np.dtype(np.float64)) == np.float64
        self._store = RowStore(self._tables, as_transformation(tx), directory)
        self._types = [(x.name, x.working_type(self._lengths)) for x in self._store.leaves]
        self._thread = ThreadPoolExecutor(1, "jax_embag_host")
        self._streams: list[_Stream] = []
        self._puts = 0
        self._last_write: Future[None] | None = None

    @property
    def steps(self) -> int:
        """The number of steps that have been put, with those of a directory's earlier processes."""
        self._wait()
        return self._store.steps

    def stream(
        self, batches: Iterable[tuple[Mapping[str, Any], Any]], ahead: int = 1
    ) -> Generator[tuple[dict[str, Array], PyTree, dict[str, Any], Any], None, None]:
        """Yields `(params, state, ids, rest)` for each batch, with working tables on the device.

        The step may donate `params` and `state`. When the loop ends, in any way, every step that
        was put is in the tables and on disk. A stream that a variable holds outlives a `break`, so
        then call `arrays()` before you read the tables.

        Args:
            batches: yields `(ids, rest)`. `ids` has every table's ids: of any shape, `Bags`,
                `KeyedBags`, or dicts of those. Negative ids become -1. `rest` is passed on, with
                its NumPy arrays copied. Ids in it are not renumbered.
            ahead: how many batches are fetched while the device works. It does not change the
                result. A loop that stops early has taken that many more from `batches`.

        Raises:
            IndexError: for an id past its table, when that batch's turn comes.
            ValueError: likewise, for a batch with more distinct ids than `max_rows`.
        """
        return self._run(iter(batches), integer(ahead, "ahead", least=0))

    def put(self, params: Mapping[str, Array], state: PyTree) -> None:
        """Takes the step's results for the batch that `stream` has just given, and returns at once.

        They are written in the background, so do not donate them afterwards.
        """
        waiting = [stream for stream in self._streams if stream.given is not None]
        if len(waiting) != 1:
            raise RuntimeError(
                f"put needs one batch that is waiting for its step, but there are {len(waiting)}. "
                "Call it once for a batch, inside the loop, and close() a stream that you left."
            )
        (stream,) = waiting
        assert stream.given is not None
        arguments.require_writable(self._tables)
        arrays = arguments.checked_results((params, state), self._store.tree, self._types)
        working = _Working(stream.given, jax.device_put(arrays, self._device))
        self._raise_failure()
        self._last_write = self._thread.submit(self._write, working, self._last_write)
        self._puts += 1
        _UNSAVED.add(self)
        stream.given, stream.has_unsaved_steps = None, True
        for each in self._streams:
            each.recent.append(working)

    def arrays(self) -> tuple[dict[str, HostArray], PyTree]:
        """`(params, state)` on the host, with every step in them. Files are brought up to date.

        They are the arrays themselves, which later steps change.
        """
        self._save()
        self._raise_failure()
        pairs = zip(self._store.leaves, self._store.arrays, strict=True)
        params, state = self._store.tree.unflatten(leaf.from_host(x) for leaf, x in pairs)
        return params, state

    def _run(self, batches: Iterator[Any], ahead: int) -> Generator[Any, None, None]:
        stream = _Stream(collections.deque(maxlen=ahead))
        requests = self._requests(batches)
        pending: collections.deque[_Request] = collections.deque()
        self._streams.append(stream)
        try:
            while True:
                pending.extend(itertools.islice(requests, ahead + 1 - len(pending)))
                if not pending:
                    break
                working, ids, rest = self._up_to_date(pending.popleft(), stream.recent)
                stream.given = working.rows
                yield *self._store.tree.unflatten(working.arrays), ids, rest
                stream.given = None
        finally:
            self._streams.remove(stream)
            if stream.has_unsaved_steps:
                self._save()
        self._raise_failure()

    def _requests(self, batches: Iterator[Any]) -> Iterator[_Request]:
        """Asks for each batch's rows. If `batches` raises, that error too waits for its turn."""
        try:
            for batch in batches:
                if not (isinstance(batch, tuple | list) and len(batch) == 2):
                    raise TypeError(
                        f"batches must yield pairs (ids, rest), but gave {batch!r:.80}."
                    )
                # The iterator may reuse its dicts and arrays for the next batch.
                yield self._request(jax.tree.map(_own_copy, (batch[0], batch[1])))
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            yield _Request((None, None), self._puts, failed)

    def _request(self, batch: tuple[PyTree, Any]) -> _Request:
        return _Request(batch, self._puts, self._thread.submit(self._fetch, batch[0]))

    def _up_to_date(
        self, request: _Request, recent: Sequence[_Working]
    ) -> tuple[_Working, PyTree, Any]:
        """Waits for a batch, and gives its rows the steps that they have missed."""
        (rows, arrays), ids = request.fetched.result()
        self._raise_failure()
        if (missed := self._puts - request.puts) > len(recent):  # Another stream has trained.
            return self._up_to_date(self._request(request.batch), recent)
        for earlier in [*recent][len(recent) - missed :]:
            positions = {
                name: renumbering.positions_in(rows[name], earlier.rows[name], length)
                for name, length in self._lengths.items()
            }
            tables = tuple(leaf.table for leaf in self._store.leaves)
            arrays = _patched(arrays, earlier.arrays, positions, tables)
        return _Working(rows, arrays), ids, request.batch[1]

    def _fetch(self, ids: PyTree) -> tuple[_Working, PyTree]:
        with jax.enable_x64(self._x64):  # The setting belongs to a thread.
            batch = renumbering.renumber(ids, self._heights, self._max_rows)
            copies = self._store.read(batch.rows, self._lengths)
            arrays, ids = jax.device_put((copies, batch.ids), self._device)
            pairs = zip(self._store.leaves, arrays, strict=True)
            return _Working(batch.rows, [leaf.from_host(x) for leaf, x in pairs]), ids

    def _write(self, working: _Working, previous: Future[None] | None) -> None:
        if previous is not None:
            previous.result()  # This step builds on that one, so it fails with it.
        pairs = zip(self._store.leaves, working.arrays, strict=True)
        self._store.write(working.rows, [leaf.to_host(x) for leaf, x in pairs])

    def _wait(self) -> None:
        if self._last_write is not None:
            self._last_write.exception()

    def _save(self) -> None:
        self._wait()
        self._store.save()
        for stream in self._streams:
            stream.has_unsaved_steps = False
        _UNSAVED.discard(self)

    def _raise_failure(self) -> None:
        """Raises the error of a step that could not be written, and forgets the steps after it."""
        if (
            (write := self._last_write) is not None
            and write.done()
            and (error := write.exception())
        ):
            self._last_write = None
            for stream in self._streams:
                stream.recent.clear()
            error.add_note(f"HostTables holds the {self._store.steps} steps before this one.")
            raise error


_UNSAVED: set[HostTables] = set()


@atexit.register
def _save_all() -> None:
    """Saves the steps of streams that were never closed."""
    for host in [*_UNSAVED]:
        host._save()


def _own_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@jax.jit(donate_argnums=0, static_argnums=3)
def _patched(
    arrays: list[Array],
    earlier: list[Array],
    positions: Mapping[str, Array],
    tables: Sequence[str | None],
) -> list[Array]:
    """Copies the rows that an earlier step has changed, and the state that all the rows share."""

    def patched(array: Array, earlier: Array, table: str | None) -> Array:
        if table is None:
            return earlier.copy()
        is_stale = jnp.expand_dims(positions[table] >= 0, range(1, array.ndim))
        return jnp.where(is_stale, jnp.take(earlier, positions[table], axis=0, mode="clip"), array)

    return [*map(patched, arrays, earlier, tables)]
