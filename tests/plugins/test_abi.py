"""What a built library and the flowexec that loads it must agree on."""

import ctypes
import subprocess

from flowexec.plugins import bridge
from flowexec.plugins.toolchain import INCLUDE, RUNTIME

# Each struct of the bridge: its name in C, and the names and offsets of its fields. Libraries that
# users have built hold these, so a change here needs a new ABI_VERSION.
VERSION = 4
STRUCTS = {
    "ShapeHandle": ("TF_ShapeHandle", {"rank": 0, "dims": 8}),
    "Item": ("FX_Item", {"number": 0, "real": 8, "data": 16}),
    "Attr": ("FX_Attr", {"name": 0, "kind": 8, "is_list": 16, "count": 20, "items": 24}),
    "Slot": ("FX_Slot", {"argument": 0, "dtype": 8, "numpy_dtype": 16}),
    "Argument": ("FX_Argument", {"name": 0, "start": 8, "stop": 12}),
    "Side": ("FX_Side", {"num_slots": 0, "num_arguments": 4, "slots": 8, "arguments": 16}),
    "Node": (
        "FX_Node",
        {"name": 0, "op": 8, "num_attrs": 16, "attrs": 24, "inputs": 32, "outputs": 56},
    ),
    "Entry": ("Entry", {"next": 0, "key": 8, "text": 16, "number": 24}),
    "Registration": (
        "Registration",
        {"next": 0, "op": 8, "device": 16, "entries": 24, "infer": 32, "start": 40},
    ),
    "Inference": (
        "Inference",
        {"op": 0, "node": 8, "inputs": 16, "outputs": 24}
        | {"combine_dims": 32, "input_array": 40, "input_as_shape": 48},
    ),
    "BusyThreads": ("BusyThreads", {"compiled": 0, "plugins": 8}),
    "Threading": ("Threading", {"busy": 0, "limit": 8, "rest": 16}),
}


def test_the_bridge_has_the_structs_of_its_version():
    structs = {k: v for k, v in vars(bridge).items() if isinstance(v, type(ctypes.Structure))}
    layouts = {
        name: {field: getattr(struct, field).offset for field, _ in struct._fields_}
        for name, struct in structs.items()
    }
    assert layouts == {name: fields for name, (_, fields) in STRUCTS.items()}
    assert bridge.ABI_VERSION == VERSION


def test_the_runtime_has_them_too():
    claims = [f"sizeof(Python) == {ctypes.sizeof(bridge._python_table())}"]
    claims += [
        "offsetof(Threading, pool.limit) == 8",
        "offsetof(Threading, pool.threads) == 16",
        f"sizeof(Threading) <= {ctypes.sizeof(bridge.Threading)}",
    ]
    # Libraries share these with each other.
    claims += ["sizeof(Task) == 56", "offsetof(FX_Pool, has_work) == 48"]
    for name, (c_name, fields) in STRUCTS.items():
        if name == "Threading":  # The bridge knows only its start, which is checked above.
            continue
        claims += [f"offsetof({c_name}, {field}) == {offset}" for field, offset in fields.items()]
        if name != "Registration":  # The bridge reads only its start.
            claims.append(f"sizeof({c_name}) == {ctypes.sizeof(getattr(bridge, name))}")
    text = '#include "runtime.c"\n' + "".join(f'_Static_assert({x}, "{x}");\n' for x in claims)
    command = ["cc", "-fsyntax-only", f"-I{INCLUDE}", f"-I{RUNTIME}", "-x", "c", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
