"""The commands that make machines into a cluster."""

from typing import Annotated, Any

from typer import Argument, Option

_LOCAL = "tcp://127.0.0.1:8786"


def scheduler(
    address: Annotated[str, Argument(metavar="[ADDRESS]", help="Where to listen: tcp:// or tls://HOST:PORT.")] = _LOCAL,
) -> None:
    """Run a Dask scheduler, for workers and campaigns to meet at. It prints its address.

    Whoever can reach it can run any code on it and on its workers. Beyond loopback, use TLS.
    """
    from tilewright.measure.station import scheduler_at, serve

    _warn_if_open(address)
    serve(lambda: scheduler_at(address), address, lambda node: print(node.address, flush=True))


def worker(
    address: Annotated[str, Argument(metavar="[ADDRESS]", help="The scheduler's.")] = _LOCAL,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="A target to offer. It may be repeated. [default: host]")
    ] = None,
    host: Annotated[
        str | None, Option(metavar="NAME", help="Where to listen. [default: the interface that reaches the scheduler]")
    ] = None,
) -> None:
    """Offer this machine to the campaigns of a cluster, until it is stopped. It runs the code that they send."""
    from tilewright.backends.registry import device_for
    from tilewright.measure.measurement import this_machine
    from tilewright.measure.station import Station, serve, worker_for
    from tilewright.targets.limits import usable_cores
    from tilewright.targets.lookup import resolve_target

    from .output import note

    targets = list(map(resolve_target, target or ["host"]))
    for each in targets:
        device_for(each)
    _warn_if_open(address)
    station = Station(targets, usable_cores(), this_machine())

    def started(_: Any) -> None:
        note(f"offering {', '.join(map(str, targets))} with {station.cores} cores to {address}")

    with station.runner:
        serve(lambda: worker_for(station, address, host), address, started)


def _warn_if_open(address: str) -> None:
    from tilewright.measure.station import is_loopback, parse_address

    from .output import note

    protocol, host, _ = parse_address(address)
    if protocol != "tls" and not is_loopback(host):
        note(f"warning: {address} has no TLS, so whoever can reach it can run code on this machine")
