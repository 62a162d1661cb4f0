"""The contract in float64 NumPy loops. It shares no code with the library."""

import numpy as np


def _read(row, max_norm, norm_type):
    if max_norm is None or row.size == 0:
        return row
    norm = np.linalg.norm(row, norm_type)
    return row * max_norm / (norm + 1e-7) if norm > max_norm else row


def embedding_bag(
    table,
    ids,
    offsets,
    cotangent,
    weights=None,
    *,
    mode,
    padding_idx=None,
    max_norm=None,
    norm_type=2.0,
    scale_grad_by_freq=False,
    out_of_range="error",
):
    """The result and the gradients of table and weights. `offsets` has a closing offset."""
    table, cotangent = np.asarray(table, np.float64), np.asarray(cotangent, np.float64)
    ids = [int(i) for i in np.ravel(ids)]
    weights = np.ones(len(ids)) if weights is None else np.asarray(weights, np.float64).ravel()
    padding = None if padding_idx is None else padding_idx % len(table)
    out = np.zeros((len(offsets) - 1, table.shape[1]))
    table_gradient, weight_gradient = np.zeros_like(table), np.zeros(len(ids))
    counts = np.zeros(len(table))

    for bag, g in enumerate(cotangent):
        span = range(offsets[bag], offsets[bag + 1])
        inside = [i for i in span if 0 <= ids[i] < len(table)]
        used = [i for i in inside if ids[i] != padding]
        named = np.array([ids[i] for i in used], int)
        np.add.at(counts, named, 1)
        rows = np.array([_read(table[row], max_norm, norm_type) for row in named])
        w = weights[used]
        divisor = {"mean": w.sum(), "sqrtn": np.sqrt((w * w).sum())}.get(mode, 1.0)
        divisor = divisor if np.isfinite(divisor) else np.nan
        if used and mode == "max":
            out[bag] = rows.max(axis=0)
            table_gradient[named[rows.argmax(axis=0)], np.arange(len(g))] += g
        elif used and divisor != 0:
            out[bag] = (w[:, None] * rows).sum(axis=0) / divisor
            np.add.at(table_gradient, named, w[:, None] * g / divisor)
            slope = {"mean": np.ones(len(w)), "sqrtn": w / divisor}.get(mode, np.zeros(len(w)))
            weight_gradient[used] = (rows @ g - slope * (out[bag] @ g)) / divisor
        if out_of_range == "error" and len(inside) < len(span):
            out[bag] = np.nan

    if scale_grad_by_freq:
        table_gradient /= np.maximum(counts, 1)[:, None]
    return out, table_gradient, weight_gradient


def embedding(table, ids, cotangent, *, padding_idx=None, **options):
    """The result and the table's gradient, for flat ids."""
    singles = (table, ids, np.arange(len(ids) + 1), cotangent)
    out = embedding_bag(*singles, mode="sum", **options)[0]
    return out, embedding_bag(*singles, mode="sum", padding_idx=padding_idx, **options)[1]


def renorm_rows(table, ids, max_norm, norm_type=2.0):
    result = np.array(table, np.float64)
    for row in set(np.ravel(ids).tolist()):
        if 0 <= row < len(result):
            result[row] = _read(result[row], max_norm, norm_type)
    return result


def touched(rows, ids, offsets, padding_idx=None):
    """The rows whose ids count."""
    named = {row for row in np.ravel(ids)[: offsets[-1]].tolist() if 0 <= row < rows}
    return sorted(named - {None if padding_idx is None else padding_idx % rows})
