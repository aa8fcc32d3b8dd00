"""The observers that an experiment asks for. Each is imported only if it is wanted."""

from collections.abc import Callable, Iterable

from auxfed.monitor.observer import Callback, Observer, Run
from auxfed.monitor.outputs import ReportObserver, TensorBoardObserver
from auxfed.state.run_state import Record
from auxfed_common.settings.operation import MonitorSettings


def make_observers(
    settings: MonitorSettings,
    console: Observer[Run] | None,
    callbacks: Iterable[Callable[[Record], object]] = (),
) -> list[Observer[Run]]:
    """Returns the observers, in the order in which they start. They end in the reverse."""
    observers: list[Observer[Run]] = []
    if settings.metrics_port:
        from auxfed.monitor.prometheus import PrometheusObserver

        observers.append(PrometheusObserver(settings))
    if settings.control_port:
        from auxfed.control.service import ControlObserver

        observers.append(ControlObserver(settings))
    if console:
        observers.append(console)
    if settings.report:
        observers.append(ReportObserver())
    if settings.tensorboard:
        observers.append(TensorBoardObserver())
    return [*observers, *map(Callback, callbacks)]
