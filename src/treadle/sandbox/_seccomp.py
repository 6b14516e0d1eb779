"""A filter for the system calls that namespaces don't confine."""

from __future__ import annotations

import errno
import platform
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
    # Much-attacked parts of the kernel that ordinary work does without.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE = 0, 4  # offsets in struct seccomp_data
_X32_CALLS = 0x40000000
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS  # as on an old kernel, so that programs fall back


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
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
