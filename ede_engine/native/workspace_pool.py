"""Gives each concurrent caller of a kernel its own workspace."""

from collections import deque
from collections.abc import Callable

from ede_engine.native.structs import NativeStruct

_MAX_IDLE_BYTES = 64 * 2**20
"""After concurrent calls, the workspaces beyond this total size are freed. One is always kept."""


class WorkspacePool:
    """`acquire` a workspace before a call and `release` it afterwards. Lock-free, and so fork-safe."""

    def __init__(self, create_workspace: Callable[[], NativeStruct]) -> None:
        self._create_workspace = create_workspace
        workspace = create_workspace()
        self.type = workspace.type
        self._idle = deque([workspace], maxlen=max(1, _MAX_IDLE_BYTES // workspace.byte_count))
        self.release = self._idle.append

    def acquire(self) -> NativeStruct:
        try:
            return self._idle.pop()
        except IndexError:
            return self._create_workspace()
