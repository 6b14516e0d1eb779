"""A filter for the system calls that namespaces don't confine."""

import errno
import os
import platform
import stat
import struct

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column below, AUDIT_ARCH
_DENIED = {
    # The kernel's keyrings, which hold the caller's secrets.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Taking over the first process, whose death ends all the others.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # Memory that no process is charged for.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    # It takes a file's mode by pointer, where the filter can't see it.
    "openat2": (437, 437),
    # Much-attacked parts of the kernel that ordinary work does without.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# A setuid file in the workspace would hand our user's rights to whoever runs it. These calls set a mode:
# their numbers, and which argument it is. ARM64 lacks the older ones.
_SETTING_MODE = {
    "chmod": ((90, None), 1),
    "fchmod": ((91, 52), 1),
    "fchmodat": ((268, 53), 2),
    "fchmodat2": ((452, 452), 2),
    "creat": ((85, None), 1),
    "mknod": ((133, None), 1),
    "mknodat": ((259, 33), 2),
    "open": ((2, None), 2),
    "openat": ((257, 56), 3),
}
_CREATING = 0o100 | 0o20000000  # O_CREAT or O_TMPFILE, without which the mode of an `open` is leftover bits

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_X32_CALLS = 0x40000000
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS  # as on an old kernel, so that programs fall back
_FORBID = 0x00050000 | errno.EPERM


def compile_filter() -> bytes | None:
    """The filter as a BPF program, or None on a processor whose call numbers aren't listed."""
    if (known := _ARCHITECTURES.get(platform.machine())) is None:
        return None
    column, architecture = known
    refuse = (_RETURN, 0, 0, _REFUSE)
    # An instruction is: operation, how many to skip if true, how many if false, operand.
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for numbers in _DENIED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), refuse]
    for name, (choices, position) in _SETTING_MODE.items():
        if (number := choices[column]) is not None:
            check = _mode_check(position, after_flags=name.startswith("open"))
            program += [(_IF_EQUAL, 0, len(check), number), *check]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _mode_check(position: int, *, after_flags: bool) -> list[tuple[int, int, int, int]]:
    # Shared folders are setgid, and copying one sets that bit. So only root's group is denied it.
    bits = stat.S_ISUID | (stat.S_ISGID if os.getegid() == 0 else 0)
    mode = _ARGUMENTS + 8 * position
    check = [(_LOAD, 0, 0, mode), (_IF_ANY_BIT, 0, 1, bits), (_RETURN, 0, 0, _FORBID)]
    if after_flags:
        check = [(_LOAD, 0, 0, mode - 8), (_IF_ANY_BIT, 0, len(check), _CREATING), *check]
    return [*check, (_RETURN, 0, 0, _ALLOW)]
