"""Removes mutation and aliasing from a region.

A write to a view is carried back to the tensor that owns the memory, which gets a new value. A view that is read
after its owner has changed is taken again from the new value. Graphs that write nothing come out as they went in.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torchless._core.errors import UnsupportedError
from torchless._graph import aliasing
from torchless._graph.ir import COND, LOOP, REFUSED, Argument, Instruction, Node, Region, TensorType, Value, map_values

# Normalisations that update their running statistics without saying so in their name, by the flag that turns it on.
_TRACKS_STATISTICS = {
    "aten.batch_norm.default": "training",
    "aten.native_batch_norm.default": "training",
    "aten._native_batch_norm_legit.default": "training",
    "aten.cudnn_batch_norm.default": "training",
    "aten.miopen_batch_norm.default": "training",
    "aten._batch_norm_with_update.default": None,
    "aten.instance_norm.default": "use_input_stats",
}


# Views that change their elements or their dtype, with the operator that undoes each.
_INVERSES = {
    "view_as_real": "aten.view_as_complex.default",
    "view_as_complex": "aten.view_as_real.default",
    "_neg_view": "aten.neg.default",
    **{name: f"aten.{name}.default" for name in aliasing.CONJUGATES},
}


def functionalize(region: Region) -> tuple[Region, dict[Value, Value]]:
    """Returns the region without mutation, and the final value of each constant that it writes to."""
    rewriter = _Rewriter({}, {}, {}, {})
    result = rewriter.rewrite(region)
    return result, {owner: rewriter.latest[owner] for owner in rewriter.written if owner.data is not None}


@dataclass(frozen=True)
class _View:
    parent: Value
    owner: Value
    node: Node
    """The call that took the view, with its arguments as they stood then."""
    index: int
    source: Value
    """The argument of `node` that stood for `parent`."""


class _Rewriter:
    """Rewrites one region. Keys are values of the original graph."""

    def __init__(
        self,
        views: dict[Value, _View],
        latest: dict[Value, Value],
        taken_from: dict[Value, Value],
        renamed: dict[Value, Value],
    ) -> None:
        self.views = views
        self.latest = latest
        """The value that now stands for each tensor that has been written to, or taken again."""
        self.taken_from = taken_from
        """For each view, its owner's value when the view was last taken."""
        self.renamed = renamed
        """Values that are only another name for a tensor, such as the result of an in-place operator."""
        self.written: dict[Value, None] = {}
        self.nodes: list[Node] = []
        self.instruction = Instruction(0, "")

    def rewrite(self, region: Region) -> Region:
        for node in region.nodes:
            self.instruction = node.instruction
            try:
                self._visit(node.mapped(self._canonical))
            except UnsupportedError as error:
                self.nodes.append(Node(REFUSED, [str(error)], {}, node.outputs, self.instruction))
        outputs = map_values(region.outputs, lambda value: self._read(self._canonical(value)))
        return Region(list(region.inputs), self.nodes, outputs)

    def _visit(self, node: Node) -> None:
        form = aliasing.functional_form(node.op)
        if node.op == COND:
            self._cond(node)
        elif node.op == LOOP:
            self._loop(node)
        elif node.op == "llama.sdpa_with_kv_cache.default":
            self._update_and_attend(node)
        elif form is None:
            self._call(node)
        else:
            self._in_place(node, *form)

    def _in_place(self, node: Node, functional: str, written_position: int) -> None:
        if aliasing.name_of(functional) in aliasing.RESTRIDING:
            if node.args[0].data is not None and functional != "aten.detach.default":
                raise UnsupportedError(f"{node.op} would change the shape of the buffer {node.args[0].name}")
            self._call(replace(node, op=functional))
            self.renamed[node.args[0]] = node.outputs[0]
        else:
            target: Value = node.argument(written_position, "cache")
            result = target.like()
            self.nodes.append(replace(node.mapped(self._read), op=functional, outputs=[result], casts=True))
            self._write(target, result)
            self.renamed |= dict.fromkeys(node.outputs, target)

    def _call(self, node: Node) -> None:
        if aliasing.name_of(node.op) in ("as_strided", "as_strided_copy"):
            node = self._on_storage(node)
        elif node.op == "aten.as_strided_scatter.default" and not aliasing.is_row_major(node.args[0]):
            raise UnsupportedError(f"{node.op} of a tensor that is not contiguous from the start of its storage")
        call = node.mapped(self._read)
        self.nodes.append(call)
        for index, output in enumerate(node.outputs):
            parent = None if self._resolves(node) else aliasing.viewed(node, index)
            if parent is not None and aliasing.is_same_tensor(node, output, parent):
                self.renamed[output] = parent
            elif parent is not None:
                owner = self._owner(parent)
                self.views[output] = _View(parent, owner, call, index, self._read(parent))
                self.taken_from[output] = self._read(owner)
        if node.op in _TRACKS_STATISTICS:
            self._track_statistics(node)

    def _resolves(self, node: Node) -> bool:
        """Whether `node` carries out a conjugation or a negation that was pending, which makes a copy."""
        name = aliasing.name_of(node.op)
        if name not in ("resolve_conj", "resolve_neg"):
            return False
        chain = self._chain(node.args[0])
        names = [aliasing.name_of(view.op) for view in chain]
        conjugations = sum(map(aliasing.conjugates, chain))
        if name == "resolve_conj":
            return aliasing.is_complex(node.args[0]) and conjugations % 2 == 1
        return (names.count("_neg_view") + conjugations * ("imag" in names)) % 2 == 1

    def _chain(self, value: Value) -> list[Node]:
        """The calls that lead to a view from the tensor that owns its memory."""
        chain = []
        while value in self.views:
            chain.append(self.views[value].node)
            value = self.views[value].parent
        return chain

    def _canonical(self, value: Value) -> Value:
        while value in self.renamed:
            value = self.renamed[value]
        return value

    def _owner(self, value: Value) -> Value:
        return self.views[value].owner if value in self.views else value

    def _read(self, value: Value) -> Value:
        """The current value of a tensor. A view whose owner has changed is first taken again."""
        view = self.views.get(value)
        if view is not None and self.taken_from[value] is not self._read(view.owner):
            self.latest[value] = self._take(view, self._read(view.parent), typed=True)
            self.taken_from[value] = self._read(view.owner)
        return self.latest.get(value, value)

    def _take(self, view: _View, source: Value, typed: bool) -> Value:
        """Takes `view` again, from `source`."""
        aliasing.require_certain(view.node)
        call = view.node.mapped(lambda value: source if value is view.source else value)
        outputs = [output.like() if typed else Value(output.name) for output in call.outputs]
        self.nodes.append(replace(call, outputs=outputs, instruction=self.instruction))
        return outputs[view.index]

    def _write(self, target: Value, new: Value) -> None:
        """Gives `target` a new value, and carries it back through each view to the tensor that owns the memory."""
        while (view := self.views.get(target)) is not None:
            target = view.parent
            new = self._put_back(view, new)
        self.latest[target] = new
        self.written[target] = None

    def _put_back(self, view: _View, new: Value) -> Value:
        """The parent of `view` with `new` in the view's place."""
        aliasing.require_certain(view.node)
        old = self._read(view.parent)
        call = view.node
        name = aliasing.name_of(view.node.op)
        if call.op == "aten.view.dtype":
            raise UnsupportedError("writing through a view of another dtype is not supported")
        if name in _INVERSES:
            return self._emit(_INVERSES[name], [new], old.like())
        if name in ("real", "imag"):
            return self._emit(f"torchless.with_{name}.default", [old, new], old.like())
        if name in aliasing.RESHAPING_VIEWS | aliasing.RESHAPES | aliasing.CONVERSIONS | aliasing.DROPOUTS:
            return self._emit("aten.reshape_as.default", [new, old], old.like())
        if name in ("select", "slice"):
            return self._emit(f"aten.{name}_scatter.default", [old, new, *call.args[1:]], old.like(), call.kwargs)
        # Taking the same view of a tensor of positions shows where each element of the view belongs.
        positions = self._emit("torchless.positions.default", [old], Value("positions"))
        return self._emit("aten.put.default", [old, self._take(view, positions, typed=False), new], old.like())

    def _emit(self, op: str, args: list[Argument], output: Value, kwargs: dict[str, Argument] | None = None) -> Value:
        self.nodes.append(Node(op, args, kwargs or {}, [output], self.instruction))
        return output

    def _on_storage(self, node: Node) -> Node:
        """Points `as_strided`, which addresses its argument's whole storage, at that storage in memory order."""
        seen = aliasing.layout_of(node.args[0])
        owner = self._owner(node.args[0])
        layout = aliasing.layout_of(owner)
        for view in self._chain(node.args[0]):
            if aliasing.conjugates(view) or aliasing.is_complex(view.outputs[0]) != aliasing.is_complex(owner):
                raise UnsupportedError(f"{node.op} of a conjugate, or of the parts of a complex tensor")
        if seen is None or layout is None or not isinstance(owner.type, TensorType):
            if owner is not node.args[0]:
                raise UnsupportedError(f"{node.op} of a view whose strides the file does not record")
            return node
        order = sorted(range(len(layout.sizes)), key=lambda axis: -layout.strides[axis])
        sizes = [layout.sizes[axis] for axis in order]
        dense = all(
            sizes[place] == 1 or layout.strides[axis] == math.prod(sizes[place + 1 :])
            for place, axis in enumerate(order)
        )
        offset = node.argument(3, "storage_offset")
        fills_storage = not layout.offset and (dense or 0 in sizes)
        offset_varies = offset is None and seen.offset and _varies(owner.type)
        if not fills_storage or offset_varies:
            raise UnsupportedError(f"{node.op} of a tensor that does not fill its storage, or at a varying offset")
        storage = Value(owner.name)
        self._call(Node("aten.permute.default", [owner, order], {}, [storage], self.instruction))
        args = [
            storage,
            node.argument(1, "size"),
            node.argument(2, "stride"),
            seen.offset if offset is None else offset,
        ]
        return replace(node, args=args, kwargs={})

    def _track_statistics(self, node: Node) -> None:
        flag = _TRACKS_STATISTICS[node.op]
        mean = node.argument(3, "running_mean")
        variance = node.argument(4, "running_var")
        if mean is None or variance is None or (flag and not node.argument(5, flag)):
            return
        momentum = node.argument(6 if flag else 5, "momentum", node.kwargs.get("exponential_average_factor"))
        args = [node.args[0], mean, variance, momentum, flag == "use_input_stats"]
        updated = [mean.like(), variance.like()]
        call = Node("torchless.running_statistics.default", args, {}, updated, self.instruction, casts=True)
        self.nodes.append(call.mapped(self._read))
        self._write(mean, updated[0])
        self._write(variance, updated[1])

    def _update_and_attend(self, node: Node) -> None:
        """Splits `sdpa_with_kv_cache`, an older operator, into two cache updates and an attention."""
        query, key, value, keys, values, start, _, *options = [*node.args, *node.kwargs.values()]
        for rows, cache in ((key, keys), (value, values)):
            self._visit(Node("llama.update_cache.default", [rows, cache, start], {}, [], self.instruction))
        named = {
            name: option
            for name, option in node.kwargs.items()
            if name in ("attn_mask", "drpout_p", "is_causal", "scale")
        }
        args = [query, keys, values, start, *options[: len(options) - len(named)]]
        self._visit(replace(node, op="llama.custom_sdpa.default", args=args, kwargs=named))

    def _nested(self) -> _Rewriter:
        nested = _Rewriter(dict(self.views), dict(self.latest), dict(self.taken_from), dict(self.renamed))
        nested.instruction = self.instruction
        return nested

    def _written_outside(self, region: Region) -> list[Value]:
        """The tensors of enclosing regions that `region` writes to."""
        nested = self._nested()
        nested.rewrite(region)
        own = {*region.inputs, *(output for node in region.walk() for output in node.outputs)}
        return [owner for owner in nested.written if owner not in own]

    def _cond(self, node: Node) -> None:
        written = list(dict.fromkeys(owner for region in node.regions() for owner in self._written_outside(region)))
        branches = [
            self._nested().rewrite(replace(region, outputs=region.outputs + written)) for region in node.regions()
        ]
        results = [owner.like() for owner in written]
        args = [map_values(node.args[0], self._read), *branches]
        self.nodes.append(replace(node, args=args, outputs=node.outputs + results))
        for owner, result in zip(written, results, strict=True):
            self._write(owner, result)

    def _loop(self, node: Node) -> None:
        count, condition, carried, body = node.args
        written = self._written_outside(body)
        nested = self._nested()
        split = len(carried)
        entering = [owner.like() for owner in written]
        results = [owner.like() for owner in written]
        nested.latest.update(zip(written, entering, strict=True))
        outputs = [*body.outputs[: 1 + split], *written, *body.outputs[1 + split :]]
        body = nested.rewrite(Region(body.inputs + entering, body.nodes, outputs))
        args = [*map_values([count, condition, carried + written], self._read), body]
        self.nodes.append(replace(node, args=args, outputs=[*node.outputs[:split], *results, *node.outputs[split:]]))
        for owner, result in zip(written, results, strict=True):
            self._write(owner, result)


def _varies(tensor: TensorType) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape)
