"""The hooks that ``install()`` sets on torch.

The code that they call is imported only when the first one fires, which keeps start-up light.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from distcompat import xla
from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.environment.settings import Settings, read_settings
from distcompat.errors import SettingsError, summarize
from distcompat.faults.traits import traits_of
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.integrations import mesh
from distcompat.intercept import imports
from distcompat.intercept.changes import Change, hook_changes
from distcompat.intercept.creation import Request, hook_creation
from distcompat.intercept.ledger import Ledger
from distcompat.plan.notices import Notice, NoticeKind
from distcompat.watch.findings import Results

if TYPE_CHECKING:
    from distcompat.groups.setup import GroupSetup
    from distcompat.groups.watching import Watching
    from distcompat.xla.setup import XlaSetup

logger = logging.getLogger("distcompat")

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_NN_FUNCTIONAL = "torch.distributed.nn.functional"


class Installation:
    """All of distcompat's state between one ``install()`` and its ``uninstall()``."""

    def __init__(self, thorough: bool, report: Callable[[], dict[str, Any]]) -> None:
        self._report = report
        self.verify: int | None = None
        """The ``verify`` that ``install`` was given, which overrides ``DISTCOMPAT_VERIFY``."""
        self.settings = Settings()
        # Each new group reads the settings again, and raises the error then.
        with contextlib.suppress(SettingsError):
            self.settings = read_settings()
        self.ledger = Ledger()
        self.registry = Registry(self._adopt)
        self.notices: list[Notice] = []
        self.watched = Results()
        self._thorough = thorough
        self.has_hooks = False
        """Whether `set_hooks` has run. This is False while only ``attach`` has been called."""
        self._sees_creation = False
        self._worlds: weakref.WeakSet[Group] = weakref.WeakSet()
        """The default groups that have been set up."""

    @property
    def has_groups(self) -> bool:
        return process_groups.default_group() in self._worlds

    def read_settings(self) -> Settings:
        found = read_settings()
        self.settings = found if self.verify is None else replace(found, verify=self.verify)
        return self.settings

    @functools.cached_property
    def groups(self) -> "GroupSetup | None":
        """The `GroupSetup`, imported on first use. None if that fails on this torch release."""
        try:
            from distcompat.groups import watching  # noqa: F401
            from distcompat.groups.services import Services
            from distcompat.groups.setup import GroupSetup
        except Exception as error:
            if _is_a_missing_file(error):
                raise  # This may be so on this rank alone, and the others would then wait for it.
            # If torch's internals have moved, the job must still be able to init.
            message = f"Nothing is repaired on torch {torch.__version__} ({summarize(error)})."
            self.warn(message, logs=True)
            return None
        services = Services(
            self.ledger, self.registry, lambda: self.settings, self.warn, self._thorough
        )
        groups = GroupSetup(services, lambda: self.xla)
        # Ranks may be threads, and from Python 3.12 cached_property has no lock.
        first: GroupSetup = vars(self).setdefault("groups", groups)
        return first

    @functools.cached_property
    def _watching(self) -> "Watching | None":
        if self.groups is None:
            return None
        from distcompat.groups.watching import Watching

        watching = Watching(self.groups.services, self.watched, self._report)
        first: Watching = vars(self).setdefault("_watching", watching)
        return first

    @functools.cached_property
    def xla(self) -> "XlaSetup":
        from distcompat.xla.setup import XlaSetup

        return XlaSetup(self.ledger, self.registry, self.read_settings, self.warn, self._trace)

    def _trace(self, read: Callable[[], Any], call: Callable[[], Any]) -> Any:
        return self._watching.replicas.record(read, call) if self._watching else call()

    @property
    def uses_xla(self) -> bool:
        return "xla" in vars(self) and self.xla.is_in_use()

    def unavailable(self) -> list[str]:
        """Return a sentence for each thing that distcompat cannot do in this job."""
        if not self.uses_xla or self._watching is None:
            return []
        return self._watching.replicas.unavailable()

    def xla_state(self) -> GroupState | None:
        return self.xla.state() if "xla" in vars(self) else None

    def set_hooks(self) -> None:
        """Hook the creation of groups, and patch FSDP2, XLA and others as they are imported."""
        self.has_hooks = True
        imports.when_imported(self.ledger, _FSDP2, self._patch_fsdp2)
        imports.when_imported(self.ledger, _NN_FUNCTIONAL, self._patch_nn_functional)
        mesh.patch(self.ledger, self.registry)
        for name in (xla.MODEL, xla.BACKEND):
            imports.when_imported(self.ledger, name, lambda module: self.xla.patch(module))
        hook_changes(self.ledger, self._changing, self._changed)
        self._sees_creation = hook_creation(
            self.ledger, self._choose, self._created, self._creating
        )
        if not self._sees_creation and self.groups:
            self.warn(
                f"torch {torch.__version__} creates groups in a way that distcompat does not know, "
                "so there is no probe. Only the catalogue's known faults are repaired."
            )
            self.groups.expect_any()

    def set_up_existing_groups(self) -> None:
        """Set up the groups that were created before ``install()``, once for each default group.

        Where the ranks are threads, each has a default group of its own.
        """
        world = process_groups.default_group()
        if self._sees_creation and world is not None and world not in self._worlds:
            for group in process_groups.live_groups():
                self._created(group, None, is_in_use=True)

    def attach(self, group: Group) -> None:
        if self.groups:
            self.read_settings()
            hook_changes(self.ledger, self._changing, self._changed)
            self.groups.attach(group)

    def check(self, group: Group | None) -> None:
        """Do the work of ``distcompat.check()``: compare the ranks, then settle verified calls."""
        if limits := self.unavailable():
            self.warn(f"distcompat.check() cannot check everything here. {' '.join(limits)}")
        if "groups" in vars(self) and self.groups:
            if self._watching:  # Compare first, since calls that differ could hang the verifiers.
                self._watching.check(group, self.uses_xla)
            self.groups.check(group)

    def warn(
        self, message: str, logs: bool | None = None, kind: NoticeKind = NoticeKind.OTHER
    ) -> None:
        """Keep a warning for this rank's report, and log it once if ``logs`` is true.

        By default only rank 0 of the job logs it.
        """
        if (notice := Notice(message, kind)) not in self.notices:
            self.notices.append(notice)
            if logs is None:
                logs = process_groups.is_first_rank()
            if logs:
                logger.warning("distcompat: %s", message)

    def _patch_fsdp2(self, module: ModuleType) -> None:
        if self.groups:
            from distcompat.integrations import fsdp2

            fsdp2.patch(module, self.ledger, self.registry, self.warn)

    def _patch_nn_functional(self, module: ModuleType) -> None:
        from distcompat.integrations import nn_functional

        nn_functional.patch(module, self.ledger, self.registry)

    def _choose(self, request: Request) -> Request:
        return self.groups.choose(request) if self.groups else request

    @contextlib.contextmanager
    def _creating(self, request: Request, name: str) -> Iterator[None]:
        """Surround torch's creation of a group with the watch, and a check for duplicate ranks."""
        with contextlib.suppress(SettingsError):  # The group's set-up raises it.
            self.read_settings()
        with contextlib.ExitStack() as stack:
            if self._watching:
                stack.enter_context(self._watching.creating(request, name))
            is_the_world = process_groups.default_group() is None
            is_a_job = is_the_world and traits_of(request.backend).moves_data
            if self.groups and is_a_job and process_groups.is_named_by_torch(name):
                claims = self.groups.claims
                stack.enter_context(claims.claiming(request.store, request.rank, request.size))
            yield

    def _created(self, group: Group, timeout: timedelta | None, is_in_use: bool = False) -> None:
        """Set up a group that torch has just created, unless that is done, and watch it."""
        if group is process_groups.default_group():
            self._worlds.add(group)
        if self.registry.bound(group) is None and self.groups:
            self.read_settings()
            with self.groups.claims.checking_in(), self.registry.recorder.making_a_group():
                self.groups.created(group, timeout, is_in_use)
        if self._watching:
            self._watching.created(group)

    def _changing(self, change: Change) -> None:
        if self._watching:
            self._watching.changing(change)
        if self.groups:
            from distcompat.groups import changes

            changes.begin(self.groups, change)

    def _changed(self, group: Group, change: Change) -> None:
        if group is process_groups.default_group() and change.parent in self._worlds:
            self._worlds.add(group)
        if self.groups:
            from distcompat.groups import changes

            changes.end(self.groups, group, change)

    def _adopt(self, group: Group) -> GroupState | None:
        """Return the state for a group whose creation was not seen, or None to leave it alone."""
        if self._sees_creation and process_groups.default_group() not in self._worlds:
            return None  # This thread is a rank that has yet to call install().
        return self.groups.adopt(group) if self.has_hooks and self.groups else None


def _is_a_missing_file(error: Exception) -> bool:
    """Return whether an import failed for want of a file, and not because torch has changed."""
    if isinstance(error, ModuleNotFoundError):
        return str(error.name).partition(".")[0] != "torch"
    return isinstance(error, OSError)
