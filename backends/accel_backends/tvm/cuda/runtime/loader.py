"""Loads one component's builds onto a GPU."""

import weakref
from pathlib import Path

from accel.errors import AccelError
from accel.protocol import Context, Settings

from ...runtime.plan import PLAN, Plan
from .program import CudaProgram
from .session import Session, Workspace, open_device

# These options change how a build is run, and not the build. Each is on by default.
SWITCHES = ("cuda_graphs", "library_kernels")


class Loader:
    def __init__(self, settings: Settings, ordinal: int) -> None:
        self._home, self._ordinal = settings.device, ordinal
        self._switches = {name: settings.options.get(name, True) for name in SWITCHES}
        for name, value in self._switches.items():
            if not isinstance(value, bool):
                raise AccelError(f'The option "{name}" takes True or False.')
        # Only loaded builds hold these, so that unloading the last frees the GPU's memory.
        self._sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        self._workspaces = settings.shared.setdefault("workspaces", weakref.WeakValueDictionary())

    def load(self, context: Context, folder: Path) -> CudaProgram:
        ordinal = self._ordinal
        if (session := self._sessions.get(ordinal)) is None:
            workspace = self._workspaces.get(ordinal) or Workspace(open_device(ordinal))
            session = Session(workspace, self._home, **self._switches)
            self._workspaces[ordinal], self._sessions[ordinal] = workspace, session
        return CudaProgram(Plan.load(folder / PLAN), folder, session, context)
