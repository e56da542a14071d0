"""Seeing past a weight penalty in the loss, which gives every parameter a gradient."""

from grad_plugins.trace import operations as known
from grad_plugins.trace.graph import Graph
from grad_plugins.trace.tape import Op, Tape, Value, ancestry, toward_sources

_ARITHMETIC = known.SIZES | known.TERMS | known.RESHAPES | {"sqrt", "tensor", "zeros"}


def _is_penalty(value: Value) -> bool:
    """Whether this is one number, made of parameters' norms and nothing else."""
    if not value.reading or value.reading.size != 1:
        return False
    past = []
    for earlier in toward_sources([value]):
        # At once, or each of a long sum's terms would walk the whole pass.
        if earlier.op and earlier.op.base not in _ARITHMETIC:
            return False
        past.append(earlier)
    sources = [v for v in past if not v.op]
    return (
        any(v.op and v.op.base in known.SIZES for v in past)
        and any(v.origin == "parameter" for v in sources)
        and all(v.origin == "parameter" or (v.reading and v.reading.size == 1) for v in sources)
    )


def _penalties(loss: Value) -> list[tuple[Op, Value]]:
    """Each penalty among the loss's terms, with the operation that adds it."""
    found, terms, seen = [], [loss], {loss}
    for term in terms:
        if term.op and term.op.base in known.TERMS:
            for value in set(term.op.inputs) - seen:
                seen.add(value)
                if term.op.base == "add" and _is_penalty(value):
                    found.append((term.op, value))
                elif value.reading and value.reading.size == 1:
                    terms.append(value)
    return found


def set_aside(tape: Tape, graph: Graph) -> set[str]:
    """Take penalties out of the trace of the parameters that get nothing else. Returns those."""
    added = [pair for loss in tape.losses if not _is_penalty(loss) for pair in _penalties(loss)]
    if not added or any(node.broken for node in graph.nodes):
        return set()
    inputs = {adder: list(adder.inputs) for adder, _ in added}
    for adder, value in added:
        adder.inputs.remove(value)
    only = ancestry([value for _, value in added]) - ancestry(tape.losses)
    ops = {value.op for value in only if value.op}
    starved = {
        name
        for name, leaves in graph.leaves.items()
        if any(edge.sender.op in ops for leaf in leaves for edge in leaf.arrivals)
        and all(edge.empty or edge.sender.op in ops for leaf in leaves for edge in leaf.arrivals)
    }
    if not starved:
        for adder, values in inputs.items():
            adder.inputs = values
        return starved
    for name in starved:
        for leaf in graph.leaves[name]:
            leaf.arrivals = [edge for edge in leaf.arrivals if edge.sender.op not in ops]
            leaf.taken = []
        graph.leaves[name] = [leaf for leaf in graph.leaves[name] if leaf.arrivals]
    tape.ops = [op for op in tape.ops if op not in ops]
    for op in ops:
        tape.results.pop(op, None)
    return starved
