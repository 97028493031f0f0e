"""Run a compiled kernel on an emulated processor: Arm under QEMU, and x86 with AVX-512 under Bochs."""

import os
import subprocess

import numpy as np

from opdock.plugin import FunctionSource
from opdock_numba_fast.codegen import entries, objects
from opdock_numba_fast.codegen.options import Options

PROGRAMS = "qemu-aarch64", "bochs", "ld.lld", "as", "objcopy"

# These are `mov x8, x3`, `svc 0` and `ret`, since llvmlite assembles only for the host.
ARM_START = """
@system_call = constant [3 x i32] [i32 u0xAA0303E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text.call"
define void @_start() {
  call void @run()
  call void @system_call(i64 1, ptr @output, i64 NBYTES, i64 64)
  call void @system_call(i64 0, ptr null, i64 0, i64 93)
  unreachable
}
"""

# A boot sector that enters 64-bit mode, turns AVX-512 on, runs the kernel and prints its output in letters.
X86_START = """
.section .boot, "ax"
.code16
.globl _start
_start: cli
    xor %ax, %ax; mov %ax, %ds
    in $0x92, %al; or $2, %al; out %al, $0x92
    movl $0x2003, 0x1000; movl $0x3003, 0x2000; movl $0x83, 0x3000
    mov $0x1000, %eax; mov %eax, %cr3
    mov $0x40620, %eax; mov %eax, %cr4
    mov $0xC0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr
    lgdt table
    mov $0x80000013, %eax; mov %eax, %cr0
    ljmp $8, $long_mode
.code64
long_mode: mov $0x1F0000, %esp
    xor %ecx, %ecx; xor %edx, %edx; mov $0xE7, %eax; xsetbv
    call run
    mov $output, %esi; mov $NBYTES, %ecx
    mov $'{', %al; out %al, $0xE9
1:  mov (%rsi), %al; shr $4, %al; add $'a', %al; out %al, $0xE9
    lodsb; and $15, %al; add $'a', %al; out %al, $0xE9
    loop 1b
    mov $'}', %al; out %al, $0xE9
    mov $shutdown, %esi; mov $8, %ecx; mov $0x8900, %dx; rep outsb
    hlt
.globl memset  # LLVM turns a loop that stores zeros into a call, and there is no C library here
memset: mov %rdi, %r8; mov %esi, %eax; mov %rdx, %rcx; rep stosb; mov %r8, %rax; ret
shutdown: .ascii "Shutdown"
segments: .quad 0, 0x00209A0000000000
table: .word 15
    .long segments
.org 510
.word 0xAA55
"""
X86_LAYOUT = "SECTIONS { .boot 0x7C00 : { *(.boot) } .all 0x100000 : { *(.text* .rodata* .data* .bss*) } }"
BOCHS_SETTINGS = """
cpu: model={model}, reset_on_triple_fault=0
floppya: 1_44=boot.img, status=inserted
boot: floppy
optramimage1: file=memory.img, address=0x100000
port_e9_hack: enabled=1
display_library: term
speaker: enabled=0
sound: driver=dummy
log: bochs.log
"""


def _harness(inputs, output):
    """Return assembly whose `run` calls the kernel once, on these arrays."""
    names = [f"input{number}" for number in range(len(inputs))] + ["output"]
    lines, words = [], []
    for name, array in zip(names, [*inputs, output], strict=True):
        text = "".join(f"\\{byte:02X}" for byte in array.tobytes())
        lines.append(f'@{name} = global [{array.nbytes} x i8] c"{text}", align 64')
        words += f"i64 ptrtoint (ptr @{name} to i64)", f"i64 {array.size}"
    return (
        "\n".join(lines)
        + f"""
@arguments = global [{len(words)} x i64] [{", ".join(words)}]
@local = global [65536 x i8] zeroinitializer, align 64
define void @run() {{
  call ptr @kernel(ptr @arguments, i64 0, i64 1, ptr @local, i64 65536)
  ret void
}}
"""
    )


def emulated(kernel, inputs, output, processor, model, width, folder):
    """Return what a kernel leaves in its last buffer on an emulator's `model`, and the kernel's assembly."""

    def run(*command, **options):
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=120, **options).stdout

    source = FunctionSource(kernel.code(), tuple(array.dtype for array in (*inputs, output)))
    text = entries.kernels_text({"kernel": source}, Options(processor, width))
    # In an object of its own, the data cannot be folded into the kernel.
    harness = _harness(inputs, output) + "declare ptr @kernel(ptr, i64, i64, ptr, i64)\n"
    harness += "" if processor.is_x86 else ARM_START.replace("NBYTES", str(output.nbytes))
    (folder / "kernel.o").write_bytes(objects.object_of(text, processor))
    (folder / "harness.o").write_bytes(objects.object_of(harness, processor))
    link = "ld.lld", "-static", "kernel.o", "harness.o", "-o", "program"
    if processor.is_x86:
        run("as", "-o", "start.o", input=X86_START.replace("NBYTES", str(output.nbytes)).encode(), check=True)
        (folder / "script").write_text(X86_LAYOUT)
        run(*link, "start.o", "-T", "script", check=True)
        run("objcopy", "-O", "binary", "-j", ".boot", "program", "boot.img", check=True)
        run("objcopy", "-O", "binary", "-j", ".all", "program", "memory.img", check=True)
        os.truncate(folder / "boot.img", 1440 * 1024)
        (folder / "settings").write_text(BOCHS_SETTINGS.format(model=model))
        shown = run(
            "bochs", "-q", "-f", "settings", input=b"continue\nquit\n", env=os.environ | {"TERM": "vt100"}
        )
        letters = np.frombuffer(shown.rpartition(b"{")[2].partition(b"}")[0], np.uint8) - ord("a")
        printed = (letters[::2] * 16 + letters[1::2]).tobytes()
    else:
        run(*link, check=True)
        printed = run("qemu-aarch64", "-cpu", model, "program", check=True)
    return np.frombuffer(printed, output.dtype), objects.machine_assembly(text, processor)
