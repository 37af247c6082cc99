"""Names for the products, which are the same in every build of a component.

A layer has its module's name, or several if layers were joined. Attention has no weights, so it is
named after the module that holds its queries' layer.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from accel.protocol import QUANTISED

from ...graph.ir import Function, Node


def _upstream(start: Node, is_wanted: Callable[[Node], bool]) -> Iterator[Node]:
    """The nearest come first, and what lies behind one is not searched."""
    waiting, seen = deque([start]), {start}
    while waiting:
        if is_wanted(node := waiting.popleft()):
            yield node
        else:
            waiting += (arg for arg in dict.fromkeys(node.args) if arg not in seen)
            seen.update(node.args)


def name_products(function: Function) -> dict[Node, list[str]]:
    weights = function.attrs["weights"]
    first, names, counts = int(function.attrs["num_input"]), {}, Counter[str]()

    def numbered(name: str) -> list[str]:
        counts[name] += 1
        return [name if counts[name] == 1 else f"{name} {counts[name]}"]

    for node in function.nodes:
        if node.op == "layer":
            read = _upstream(node.args[0], lambda each: each.op == "weight")
            paths = (f".{weights[each.attrs['index'] - first]}" for each in read)
            found = sorted(
                {path.removesuffix(QUANTISED).removesuffix(".weight")[1:] for path in paths}
            )
            names[node] = found or numbered("(constant)")
        elif node.op == "attention":
            layer = next(_upstream(node.args[0], lambda each: each.op == "layer"), None)
            holder = names[layer][0].rpartition(".")[0] if layer else ""
            names[node] = numbered(f"{holder} (attention)".lstrip())
    return names
