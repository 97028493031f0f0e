"""Optimise LLVM assembly, and turn it into a relocatable object.

This file needs only llvmlite, so that a worker process which runs it as a script starts quickly. The script
takes a processor's three fields as its arguments, reads assembly, and writes the object.
"""

import sys
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm


def _optimised(text: str, processor: Sequence[str]) -> tuple[Any, Any]:
    """Return the module of some assembly after LLVM's passes, and the target machine."""
    triple, name, features = processor
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple).create_target_machine(
        name, features, opt=3, reloc="pic", codemodel="small"
    )
    # A context of its own lets LLVM free all that it has made for this module.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return module, target


def object_of(text: str, processor: Sequence[str]) -> bytes:
    module, target = _optimised(text, processor)
    return bytes(target.emit_object(module))


def optimised_text(text: str, processor: Sequence[str]) -> str:
    return str(_optimised(text, processor)[0])


def machine_assembly(text: str, processor: Sequence[str]) -> str:
    module, target = _optimised(text, processor)
    return str(target.emit_assembly(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(object_of(sys.stdin.buffer.read().decode(), sys.argv[1:]))
