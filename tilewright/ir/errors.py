"""The errors meant for users. Each message names the cause and, where there is one, the remedy."""


class Error(Exception):
    """The base of every error that Tilewright raises on purpose."""


class SpecError(Error):
    """A workload spec, or another source of workloads, cannot be read."""


class UnsupportedError(Error):
    """A workload is well formed, but no backend generates code for it."""


class GraphError(Error):
    """A model or a traced function cannot be read, or its shapes or types do not fit together."""


class KernelError(Error):
    """A kernel in `tilewright.language` has a mistake."""


class OperandError(Error):
    """An array does not fit the kernel that it was given to."""


class TargetError(Error):
    """A target is unknown, or this machine cannot run its code."""


class DeviceError(Error):
    """A device's driver refused a request, or a kernel faulted on it."""


class ClusterError(Error):
    """A cluster cannot be reached, or has no worker that suits."""


class ScheduleError(Error):
    """A schedule is not legal for its workload and target."""


class DatabaseError(Error):
    """A tuning database cannot be read or written."""


class ModelFileError(Error):
    """A saved model cannot be read."""


class MissError(Error):
    """Strict compilation found no exact winner in the tuning database."""


def quote(text: object, limit: int = 80) -> str:
    """A user's text as it appears in a message: quoted, printable and short."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")
