"""Build bare-metal programs for a Cortex-M0, and run them on QEMU's micro:bit."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

_COMPILER = "arm-none-eabi-gcc"
_COMPILER_FLAGS = (
    "-mcpu=cortex-m0 -mthumb -Os -ffunction-sections -fdata-sections -fstack-usage "
    "-nostdlib --specs=nano.specs -Wl,--gc-sections -T layout.ld -o program"
)
_EMULATOR = "qemu-system-arm"
_EMULATOR_FLAGS = "-M microbit -display none -serial none -monitor none -semihosting"
_TIMEOUT_SECONDS = 60
_LINKER_SCRIPT = """
MEMORY { flash : ORIGIN = 0, LENGTH = 256K  ram : ORIGIN = 0x20000000, LENGTH = 16K }
ENTRY(start)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .data : { data = .; *(.data*) data_end = .; } > ram AT > flash
    data_image = LOADADDR(.data);
    .bss : { *(.bss*) } > ram
}
"""
# Copies .data to RAM, calls main, and reports its exit status through Arm semihosting.
_STARTUP_SOURCE = """
extern char data[], data_end[], data_image[];
int main(void);
void start(void) {
    for (volatile char *destination = data, *source = data_image; destination < data_end;)
        *destination++ = *source++;
    unsigned long exit_block[2] = {0x20026 /* ADP_Stopped_ApplicationExit */, main()};
    register int operation __asm__("r0") = 0x20; /* SYS_EXIT_EXTENDED */
    register void *parameter __asm__("r1") = exit_block;
    __asm__ volatile("bkpt 0xab" : : "r"(operation), "r"(parameter) : "memory");
}
__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20004000, (void *)start};
"""


def is_available() -> bool:
    """Return whether the cross-compiler and the emulator are on the path."""
    return all(map(shutil.which, (_COMPILER, _EMULATOR)))


def build_program(
    directory: Path, main_source: str, *compiler_arguments: str, libraries: Sequence[str] = ()
) -> Path:
    """Compile the C code `main_source` in `directory`, and return the path of the executable.

    `compiler_arguments` are further source files and flags. Only `libraries` are linked.
    """
    (directory / "layout.ld").write_text(_LINKER_SCRIPT)
    (directory / "start.c").write_text(_STARTUP_SOURCE)
    (directory / "main.c").write_text(main_source)
    command = [_COMPILER, *_COMPILER_FLAGS.split(), "start.c", "main.c"]
    subprocess.run([*command, *compiler_arguments, *libraries], cwd=directory, check=True)
    return directory / "program"


def measure_flash_bytes(program: Path) -> int:
    """Return the size of the code and initialized data of `program`, including start-up code."""
    _, size_line = subprocess.check_output(["arm-none-eabi-size", program], text=True).splitlines()
    text_bytes, data_bytes, *_ = size_line.split()
    return int(text_bytes) + int(data_bytes)


def list_symbols(program: Path) -> list[str]:
    """Return the names in the symbol table of `program`."""
    return subprocess.check_output(["arm-none-eabi-nm", "-j", program], text=True).split()


def run_program(program: Path, *emulator_flags: str) -> int:
    """Run `program` in the emulator, and return the exit status of its `main`."""
    command = [_EMULATOR, *_EMULATOR_FLAGS.split(), "-kernel", str(program), *emulator_flags]
    return subprocess.run(command, timeout=_TIMEOUT_SECONDS).returncode


def count_instructions(program: Path) -> int:
    """Return the number of instructions that `program` executes."""
    help_text = subprocess.check_output([_EMULATOR, "--help"], text=True)
    if "-singlestep" in help_text:
        single_step_flags = ["-singlestep"]
    else:
        single_step_flags = ["-accel", "tcg,one-insn-per-tb=on"]
    log_path = program.with_suffix(".log")
    run_program(program, *single_step_flags, "-d", "exec,nochain", "-D", str(log_path))
    return len(re.findall(rb"(?m)^Trace", log_path.read_bytes()))
