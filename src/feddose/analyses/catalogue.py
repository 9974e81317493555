"""Every task by name: ours, and those installed as plug-ins."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

import feddose.learning.methods  # noqa: F401  # A site needs PyTorch before one_thread_each.
from feddose.analyses.associate.task import Associate
from feddose.analyses.evaluate.task import Evaluate
from feddose.analyses.explain.task import Explain
from feddose.analyses.export.task import Export
from feddose.analyses.states.task import States
from feddose.analyses.task import Task
from feddose.analyses.train.task import Train
from feddose.analyses.validate.task import Validate
from feddose.core.errors import InputError
from feddose.core.wording import quote, some, suggestion

#: A package offers a task as an entry point of this group, under the task's name.
PLUGINS = "feddose.analyses"
#: Of a plan that names none, and of a rehearsal.
DEFAULT_TASK = Train
#: A plan's hash covers these three names even where it lacks the task, as version 1 wrote them.
ALWAYS_NAMED = (Train.name, Evaluate.name, Explain.name)
OUR_TASKS: dict[str, type[Task[Any, Any]]] = {
    task.name: task for task in (Train, Evaluate, Explain, Validate, Associate, Export, States)
}


@cache
def find_task(name: str) -> type[Task[Any, Any]]:
    """A plug-in's code is imported only when its name is asked for."""
    if name in OUR_TASKS:
        return OUR_TASKS[name]
    for plugin in entry_points(group=PLUGINS, name=name):
        task = plugin.load()
        if not (isinstance(task, type) and issubclass(task, Task) and task.name == name):
            raise InputError(
                f"The entry point {name} = {plugin.value} must name a Task whose name is {name!r}."
            )
        return task
    known = [*OUR_TASKS, *(each.name for each in entry_points(group=PLUGINS))]
    raise InputError(
        f"the key tasks.{name} is unknown.{suggestion(name, known)} The tasks here are "
        f"{some(known, 20)}. If {quote(name)} is a plug-in, install it."
    )
