"""Describes a kind of call: all calls with like arguments from one line.

The description is worked out once for the kind, so that recording each call is cheap.
"""

import dis
import functools
import zlib
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType
from typing import Any

from distcompat.environment.secrets import clean
from distcompat.watch.snapshot import Call, Origin

Path = tuple[tuple[CodeType, int], ...]
"""The frames outside torch, each as its code and bytecode offset, with the innermost first."""

_ENDS_A_STATEMENT = ("POP_TOP", "STORE_", "RESUME", "RETURN", "RAISE", "RERAISE")
_LEAVES = ("RETURN", "RAISE", "RERAISE")
_MOST_NAMES, _LONGEST_NAME = 8, 32


class Role(Enum):
    """How other ranks must match a call."""

    COLLECTIVE = 0
    SEND = 1
    RECV = 2
    DDP = 3
    """A forward pass of DDP. It is not a call, but shows that DDP will make some from C++."""
    NONE = 4
    """A call that no other rank has to match."""


@dataclass(eq=False)
class Kind:
    """What all calls with like arguments from one line have in common."""

    log: Any
    """The `history.Log` of the call's track."""
    call: Call
    role: Role = Role.COLLECTIVE
    peer: int = 0
    tag: int = 0
    last_words: bytes = b""
    moves_count: bool = False
    """Whether the call advances the backend's count on some ranks only, as a send does on gloo."""
    path: Path = ()
    """The callers. This also keeps alive the code objects whose ids are in the kind's cache key."""
    module: str = ""
    """The module whose parameters FSDP2 gathers in this call."""
    by_module: "dict[str, Kind] | None" = field(default=None, repr=False)
    """For FSDP2's all-gathers, which all come from one line: a separate kind for each module."""

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin(self.module, *_read_path(self.path))

    @functools.cached_property
    def identity(self) -> bytes:
        """The bytes that go into a track's digest. Ranks with equal digests need no closer look."""
        if self.role is not Role.COLLECTIVE:
            return self.call.signature.encode()
        text = f"{self.call.signature}|{self.module}|{self.origin.context}"
        return text.encode(errors="replace")


@functools.lru_cache(maxsize=1024)
def _read_path(path: Path) -> tuple[str, str, str]:
    """Return the ``names``, ``context`` and ``path`` of an `Origin`."""
    statements = [_statement(code, offset) for code, offset in path]
    context = "; ".join(
        f"{code.co_name} {names}"
        for (code, _), (names, _) in zip(path[:2], statements, strict=False)
    )
    steps = [
        f"{_function(code):x}.{code.co_firstlineno}-{block}.{offset}"
        for (code, offset), (_, block) in zip(path, statements, strict=True)
    ]
    innermost_names = statements[0][0] if path else ""
    return innermost_names, context, " ".join(reversed(steps))


def _function(code: CodeType) -> int:
    """Return a number that identifies a function by its name, or a lambda by its line.

    Methods of one name in two classes get the same number, because they are branches of one call.
    """
    name = (code.co_filename, code.co_firstlineno) if code.co_name == "<lambda>" else code.co_name
    return zlib.crc32(ascii(name).encode())


@functools.lru_cache(maxsize=1024)
def _statement(code: CodeType, offset: int) -> tuple[str, int]:
    """Return the names that a call's statement mentions, and the number of its basic block."""
    names: list[str] = []
    block = 0
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        jumps = instruction.opcode in dis.hasjrel or instruction.opname.startswith(_LEAVES)
        block += jumps + instruction.is_jump_target
        if jumps or instruction.opname.startswith(_ENDS_A_STATEMENT):
            names = []
        elif instruction.opname.startswith("LOAD_"):
            loaded = instruction.argval
            names += filter(_is_a_name, loaded if isinstance(loaded, tuple) else [loaded])
    return clean(" ".join(names[-_MOST_NAMES:])), block


def _is_a_name(loaded: object) -> bool:
    """Whether a loaded value is a name, or a string that looks like one: ``metrics["loss"]``."""
    return isinstance(loaded, str) and loaded.isidentifier() and len(loaded) <= _LONGEST_NAME
