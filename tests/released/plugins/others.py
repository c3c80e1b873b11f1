from guidekit import Measure, Metric, Schedule


class Square(Schedule):
    name = "square"

    def at(self, progress):
        return 1 - progress**2


class Questions(Metric):
    name = "questions"

    def measure(self, judged):
        return {"questions": Measure(["?" in text for text in judged.texts])}


def schedules():
    return [Square]


def metrics():
    return [Questions]
