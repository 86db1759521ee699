"""Running calls as a device does, with every state fed back."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.streaming import first_values
from tosac.ir.turns import Call, Run


def on_its_own_state(
    analysis: Analysis, runs: Mapping[str, Run], calls: Iterable[Call]
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each call's method and outputs, without the buffers. A state that the caller passes is fed back too."""
    states: dict[str, Tensor] = {}
    for call in calls:
        if call.starts_anew:
            states.clear()
        method = analysis.methods[call.method]
        inputs = dict(enumerate(call.sample))
        first = first_values(method.model, method.ties)
        for tie in method.ties:
            inputs[tie.input] = states.get(tie.name, first[tie.input])
        outputs = runs[call.method]([inputs[position] for position in range(len(inputs))])
        for tie in method.ties:
            states[tie.name] = outputs[tie.output].clone()  # It may be a view of a sample, whose buffer is reused.
        yield call.method, outputs[: len(outputs) - len(method.model.states)]
