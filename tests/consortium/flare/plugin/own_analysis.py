"""A user's own analysis, whole: how many people are older than a given age."""

from feddose.analyses.task import Task
from feddose.cohort.splits import Split
from feddose.core.files import write_json
from feddose.core.message import Message, require
from feddose.federation.fixed_point import counts
from feddose.federation.request import Request
from feddose.study.spec.settings import Table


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
    age: float = 18


class Counted(Message):
    people: int
    warnings: tuple[str, ...] = ()


class CountOlder(Task[Options, Counted]):
    name = "older"
    purpose = "count the people over an age"
    options_type = Options

    def requests(self):
        return {self.name: [AskOlder]}

    def admit(self, request):
        super().admit(request)
        require(request.age == self.options.age, "age")

    def run(self, federation, progress):
        coordinator = federation.coordinator(self.name, Split(seed=self.scope.seed))
        return Counted(people=coordinator.sum(AskOlder(age=self.options.age)).people)

    def write(self, folder, result):
        write_json(folder / "older.json", result)
