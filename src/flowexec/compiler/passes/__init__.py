"""These passes build, rewrite, partition and analyse a program. They run in this order.

| Module | Job |
|---|---|
| `pruning`, `placement` | build the program, and choose each node's kernel and device |
| `simplify`, `expanding` | apply rewrite rules to one instruction at a time |
| `emit_order` | orders the `Emit` nodes of a streamed step |
| `object_constants` | copies the mutable objects that a step takes from a constant |
| `partition`, `chains` | cut the program into the units that the scheduler sees |
| `aliasing` | finds the results that must be read-only or copied |

A rewrite rule is a function of an `ir.Instruction` and an `emit` callback. It returns a value to
replace each of the instruction's outputs, or None if it does not apply:

    def _drop_repeated_abs(instruction: Instruction, emit: Emit) -> list[Value] | None:
        '''Rewrite `Abs(Abs(x))` to `Abs(x)`.'''
        if instruction.op.name != "Abs" or instruction.after:
            return None
        inner = instruction.inputs[0].producer
        is_abs = inner is not None and inner.op.name == "Abs" and inner.builtin is not None
        return instruction.inputs if is_abs else None

To enable a rule, add it to `rules` in `simplify.simplify`. Its key there is the label under which
`explain` lists the nodes that it replaced. The driver works as follows:

- It visits each instruction once, in order, with its inputs already rewritten.
- It offers only pure instructions to the rules, and the first rule that returns values wins.
- It does not revisit emitted instructions, nor remove a producer that has lost its last reader.
  No later pass removes one either, so it stays in the plan.

A rule has these duties:

- It returns values with the same dtypes, shapes and elements as the old outputs.
- It calls `emit` for each new instruction, in order, and only once it is sure to apply. A new
  instruction keeps the old one's `node`. `expanding._emit_chain` shows how to build one. An input's
  value is in its `constant`, if it is known.
- If the instruction has control dependencies (`after`), the rule declines or passes them on. The
  same goes for a producer that the rule bypasses, by using that producer's inputs.
- It matches on `op.name`, and checks the `builtin` of each producer that it matches, since a user
  may have replaced an op's kernel. The driver has checked that of the instruction itself.

A rewrite that needs the whole program is a function that changes an `ir.Program` in place, called
from `plan._rewrite`. `object_constants` is a short example. `Program.check` runs after the
rewrites, and `print(program)` shows the IR at any point.
"""
