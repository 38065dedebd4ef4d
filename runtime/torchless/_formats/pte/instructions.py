"""Translates a method's instructions to IR nodes, recovering conditionals and loops from its jumps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torchless._core.errors import InvalidProgramError, Missing, UnsupportedError
from torchless._formats import xnnpack
from torchless._formats.pte import operators
from torchless._formats.pte.plan import DelegateCall, JumpFalse, KernelCall, Move, Plan, PlanInstruction, TensorSlot
from torchless._formats.pte.registers import OUT_OF_SCOPE, Memory, Registers
from torchless._formats.source import entry, require, typed
from torchless._graph.aliasing import functional_form
from torchless._graph.ir import COND, LOOP, MARK, Argument, Instruction, Node, Region, Value

_MAX_NESTING = 8
_DELEGATE_ADVICE = "it holds code for other hardware; export again with XnnpackPartitioner, or with no partitioner"


def label(call: PlanInstruction) -> str:
    if isinstance(call, KernelCall):
        return operators.spelling(call)
    return call.backend if isinstance(call, DelegateCall) else f"{type(call).__name__}Call"


class Translator:
    def __init__(self, plan: Plan, memory: Memory) -> None:
        self.plan = plan
        self.registers = Registers(plan, memory, self._view)
        self.nodes: list[Node] = []
        self.missing: list[Missing] = []
        self._instruction = Instruction(0, "")
        self._depth = 0
        self._loop_ends: dict[int, list[int]] = {}
        for index, call in enumerate(plan.instructions):
            if isinstance(call, JumpFalse) and call.target <= index:
                self._loop_ends.setdefault(call.target, []).append(index)

    def translate(self, start: int, stop: int) -> None:
        """Translates the instructions from `start` up to `stop`. No jump may leave that range."""
        while start < stop:
            call = self._at(start)
            ends = [end for end in self._loop_ends.get(start, ()) if end < stop]
            if ends:
                start = self._loop(start, ends[-1])
            elif isinstance(call, JumpFalse):
                start = self._cond(start, call, stop)
            else:
                self._plain(call)
                start += 1

    def _at(self, index: int) -> PlanInstruction:
        """Returns an instruction, and makes it the one that new nodes belong to."""
        self._instruction = Instruction(index, label(self.plan.instructions[index]))
        return self.plan.instructions[index]

    def _add(
        self, op: str, args: list[Argument], outputs: list[Value], casts: bool = False, **kwargs: Argument
    ) -> None:
        self.nodes.append(Node(op, args, kwargs, outputs, self._instruction, casts))

    def _fresh(self, index: int) -> Value:
        """A new value for a slot. A scalar gets no type, since its slot may be a placeholder of another type."""
        slot = self.plan.values[index]
        return Value(f"%{index}", slot.type if isinstance(slot, TensorSlot) else None)

    def _tensor_slot(self, index: int) -> TensorSlot:
        slot = self.plan.values[index]
        if not isinstance(slot, TensorSlot):
            raise InvalidProgramError(f"value {index} of {self.plan.name} should be a tensor")
        return slot

    def _view(self, base: Value, slot: TensorSlot) -> Value:
        if slot.dynamic:
            raise InvalidProgramError(f"a dynamic value of {self.plan.name} is read before anything writes it")
        view = Value(base.name, slot.type)
        self._add("aten.view.default", [base, list(slot.sizes)], [view])
        return view

    def _store(self, index: int, value: Value) -> None:
        if self.registers.is_state(index):
            self._add("aten.copy_.default", [self.registers.read(index), value], [])
        else:
            self.registers.write(index, value)

    def _plain(self, call: PlanInstruction) -> None:
        """Translates an instruction that is not control flow."""
        before = len(self.nodes)
        try:
            if isinstance(call, KernelCall):
                self._kernel(call)
            elif isinstance(call, DelegateCall):
                self._delegate(call)
            elif isinstance(call, Move):
                self.registers.write(call.destination, self.registers.read(call.source))
        except UnsupportedError as error:
            self.missing.append(
                Missing("delegate" if isinstance(call, DelegateCall) else "operator", label(call), str(error))
            )
            # Its results exist from here on, with nothing to compute them, so that the rest can still be checked.
            for index in call.args if isinstance(call, KernelCall | DelegateCall) else ():
                if index not in self.registers.bound and not self.registers.is_state(index):
                    self.registers.write(index, Value(f"%{index}"))
        if len(self.nodes) == before:
            self._add(MARK, [], [])

    def _kernel(self, call: KernelCall) -> None:
        op = operators.functional_name(call)
        arguments, results = operators.split_arguments(call, self.plan)
        require(min(results, default=0) >= 0, f"a result of {call.name} is None")
        form = functional_form(op)
        if form:
            self._in_place(op, arguments, form[1], results)
            return
        args = [self.registers.read(index) for index in arguments]
        outputs = [self._fresh(index) for index in results]
        source = self._tensor_slot(entry(arguments, 0, "argument")) if op == "aten.squeeze_copy.dims" else None
        if source is not None and source.dynamic:
            # Only the file's bounds say which dimensions of a dynamic tensor are always 1.
            dims = typed(entry(args, 1, "argument"), list[int], f"a call of {call.name}")
            rank = len(source.sizes)
            require(all(-rank <= dim < rank for dim in dims), f"{call.name} is given the dimensions {dims}")
            op = "executorch_prim.squeeze.default"
            args[1] = [dim for dim in dims if source.sizes[dim] == 1]
        if op == "llama.fast_hadamard_transform.default":
            sizes = self._tensor_slot(entry(results, 0, "result")).sizes
            args.append(entry(sizes, len(sizes) - 1, "dimension"))
        dtype = {"dtype": self._tensor_slot(entry(results, 0, "result")).dtype} if operators.takes_dtype(op) else {}
        self._add(op, args, outputs, casts=op != "aten.view.default", **dtype)
        for index, output in zip(results, outputs, strict=True):
            self._store(index, output)

    def _in_place(self, op: str, arguments: list[int], position: int, results: list[int]) -> None:
        target = entry(arguments, position, "argument")
        slot = self._tensor_slot(target)
        if op == "aten.copy_.default" and target not in self.registers.bound and not self.registers.is_state(target):
            # Nothing has read this memory, so whatever was last written at its address is dead.
            args = [self.registers.read(entry(arguments, 1, "argument"))]
            first = self._fresh(target)
            if slot.dynamic:
                self._add("aten.clone.default", args, [first], casts=True)
            else:
                self._add("aten.expand_copy.default", [*args, list(slot.sizes)], [first], casts=True)
            self.registers.write(target, first)
        else:
            self._add(op, [self.registers.read(index) for index in arguments], [])
        for index in results:
            if index != target:  # another name for the target, or the dummy result of a cache update
                self.registers.bound[index] = self.registers.read(target) if position == 0 else None

    def _delegate(self, call: DelegateCall) -> None:
        if call.backend != "XnnpackBackend":
            raise UnsupportedError(_DELEGATE_ADVICE)
        if call.processed is None:
            raise InvalidProgramError(f"a delegate of {self.plan.name} has no data")
        memory = self.registers.memory
        graph = xnnpack.Graph(memory.container.delegate_data(call.processed), memory.blob)
        slots = [self._tensor_slot(index) for index in call.args]
        for position in (*graph.input_positions, *graph.output_positions):
            entry(call.args, position, "a delegate's argument")
        inputs = {position: self.registers.read(call.args[position]) for position in graph.input_positions}
        outputs = {position: self._fresh(call.args[position]) for position in graph.output_positions}
        self.nodes += xnnpack.decode(graph, inputs, outputs, [slot.dim_order for slot in slots], self._instruction)
        for position, output in outputs.items():
            self._store(call.args[position], output)

    @contextmanager
    def _nested(self) -> Iterator[Registers]:
        """Translates into a new scope, with registers and nodes of its own."""
        outer_registers = self.registers
        outer_nodes = self.nodes
        outer_instruction = self._instruction
        self.registers = self.registers.fork()
        self.nodes = []
        self._depth += 1
        if self._depth > _MAX_NESTING:
            raise UnsupportedError(f"control flow is nested more than {_MAX_NESTING} deep")
        yield self.registers
        outer_registers.inherited |= self.registers.inherited - outer_registers.assigned
        self.registers = outer_registers
        self.nodes = outer_nodes
        self._instruction = outer_instruction
        self._depth -= 1

    def _leave(self, inner: list[Registers], kept: dict[int, Value]) -> None:
        """Binds `kept`, the results of nested scopes, and puts whatever else they wrote out of scope."""
        for index in sorted({index for registers in inner for index in registers.assigned} - kept.keys()):
            self.registers.write(index, OUT_OF_SCOPE)
        for index, value in kept.items():
            self.registers.write(index, value)

    def _merged(self, index: int) -> Value:
        """A new value for a slot that a conditional or a loop gives a result in."""
        slot = self.plan.values[index]
        return Value(f"%{index}", type(slot)) if isinstance(slot, int | float) else self._fresh(index)

    def _cond(self, start: int, jump: JumpFalse, stop: int) -> int:
        """Translates `JumpFalse -> else; then...; JumpFalse on false -> end; else...`, and returns where it ends."""
        middle = jump.target
        end = middle
        last = self.plan.instructions[middle - 1] if start < middle - 1 < stop else None
        has_else = isinstance(last, JumpFalse) and self.plan.values[last.condition] is False and last.target >= middle
        if isinstance(last, JumpFalse) and has_else:
            end = last.target
        if not start < middle <= end <= stop:
            raise UnsupportedError(
                f"instruction {start} of {self.plan.name} jumps in a way that is no `if` and no loop"
            )
        predicate = self._truth(jump.condition)
        scopes = []
        bodies = []
        then_end = middle - 1 if has_else else middle
        for first, limit in ((start + 1, then_end), (middle, end)):
            with self._nested() as registers:
                self.translate(first, limit)
                if limit == middle - 1 and has_else:
                    self._plain(self._at(limit))
                scopes.append(registers)
                bodies.append(self.nodes)
        either = scopes[0].assigned | scopes[1].assigned
        live = [
            index
            for index in sorted(either)
            if all(scope.bound.get(index, OUT_OF_SCOPE) is not OUT_OF_SCOPE for scope in scopes)
        ]
        kept = {index: self._merged(index) for index in live}
        regions = [Region([], body, [scope.bound[i] for i in live]) for scope, body in zip(scopes, bodies, strict=True)]
        self._add(COND, [predicate, *regions], list(kept.values()))
        self._leave(scopes, kept)
        return end

    def _loop(self, start: int, end: int) -> int:
        """Translates `body...; JumpFalse -> body`, which runs at least once, and returns where it ends."""
        for call in self.plan.instructions[start:end]:
            if (
                isinstance(call, KernelCall)
                and call.name.endswith("et_copy_index")
                and call.args[0] not in self.registers.bound
            ):
                rows = self._fresh(call.args[0])
                slot = self._tensor_slot(call.args[0])
                self._add(
                    "aten.zeros.default",
                    [[0 if slot.dynamic else slot.sizes[0], *slot.sizes[1:]]],
                    [rows],
                    dtype=slot.dtype,
                )
                self.registers.write(call.args[0], rows)
        # A first translation finds the values that the loop carries: those that it reads and then writes.
        trial, _ = self._body(start, end, {})
        entering = {index: self._merged(index) for index in sorted(trial.inherited & trial.assigned)}
        initial = [self.registers.read(index) for index in entering]
        registers, body = self._body(start, end, entering)
        kept = {index: self._merged(index) for index in entering}
        self._add(LOOP, [None, None, initial, body], list(kept.values()))
        self._leave([registers], kept)
        return end + 1

    def _body(self, start: int, end: int, entering: dict[int, Value]) -> tuple[Registers, Region]:
        with self._nested() as registers:
            registers.bound.update(entering)
            self.translate(start, end)
            jump = self._at(end)
            again = Value("again", bool)
            self._add("python.not.default", [self._truth(jump.condition)], [again])  # type: ignore[union-attr]
            outputs = [again, *(registers.read(index) for index in entering)]
            body = Region([Value("round", int), *entering.values()], self.nodes, outputs)
        return registers, body

    def _truth(self, index: int) -> Argument:
        """A jump's condition as one boolean, which is false if any of its elements is."""
        if not isinstance(self.plan.values[index], TensorSlot):
            return self.registers.read(index)
        truth = Value(f"%{index}")
        self._add("aten.all.default", [self.registers.read(index)], [truth])
        return truth
