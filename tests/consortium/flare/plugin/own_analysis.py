"""A user's own analysis, whole: how many people are older than a given age."""

from typing import Annotated

from feddose.analyses.calls import Analysis, ExactCall
from feddose.analyses.task import Mandate, Task
from feddose.core.flags import Option
from feddose.core.message import Message, Result, require
from feddose.core.options import Table
from feddose.federation.fixed_point import counts
from feddose.federation.request import Request


class Older(Message):
    people: int


class AskOlder(Request[Older]):
    reply_type = Older
    tells = "how many people are over the plan's age"
    age: float

    def quantities(self, agreement):
        return {"people": counts()}

    def answer(self, site, memory):
        return Older(people=(site.people.covariate("age") > self.age).sum())


class Options(Table):
    age: Annotated[float, Option("The age to count from.", "YEARS")] = 18


class OlderCall(Options, ExactCall):
    """Count the people over an age."""


class Counted(Result):
    people: int


class CountOlder(Task[Options, Counted]):
    name = "older"

    def mandate(self):
        return Mandate(
            purpose="count the people over an age",
            requests={self.name: [AskOlder]},
            allowed=self.scope.allowing(),
            also_check=lambda request: require(request.age == self.options.age, "age"),
        )

    def run(self, federation, progress):
        coordinator = federation.coordinator(self.name, self.scope.everybody)
        return Counted(people=coordinator.sum(AskOlder(age=self.options.age)).people)


OLDER = Analysis("older", OlderCall, lambda: CountOlder)
older = OLDER.python_call()
