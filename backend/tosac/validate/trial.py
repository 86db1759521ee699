"""Running the samples on the device and in Python side by side."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tosac.compiler.metrics import Metric
from tosac.ir.turns import Call
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import States
from tosac.validate import diagnosis
from tosac.validate.comparison import differing_outputs
from tosac.validate.device import Device, Silence
from tosac.validate.expectation import Expected, HostMethod
from tosac.validate.record import MethodRecord
from tosac.validate.session import Answer, DeviceCall, Session
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array
from tosac_schemas.manifest import Manifest

_SLOWEST_DEVICE = 10  # times the estimate


class Trial:
    def __init__(
        self, bundle: Bundle, device: Device, metrics: dict[str, Metric | str | None], is_emulated: bool
    ) -> None:
        """`metrics` has an entry for each method."""
        firmware = bundle.manifest.firmware
        assert firmware
        self._name = firmware.name
        self._is_emulated = is_emulated
        self._states = States()
        self.records = {
            name: MethodRecord(name, number, HostMethod(bundle, name, self._states), metrics[name])
            for number, name in enumerate(firmware.methods)
        }
        has_state = any(record.host.has_state for record in self.records.values())
        self.session = Session(device, firmware, has_state)
        self.samples = 0
        self.wrong_constants: list[str] = []
        self.findings: list[str] = []
        self._has_differed = False
        self._manifest = bundle.manifest

    def run(self, calls: Iterable[Call]) -> None:
        """Raises `TosacError` if the device cannot go on."""
        with self._explaining("", self._manifest):
            self.session.open()
        with self._explaining("While it checked its constants: ", self._manifest):
            self.wrong_constants = self.session.wrong_constants()
        if self.wrong_constants:
            self.findings.append(diagnosis.of_constants(self.wrong_constants))
        for name, sample, starts_anew, _ in calls:
            record = self.records[name]
            place = f"sample {self.samples}{name and f' ({name})'}"
            if starts_anew:
                self._states.clear()
                self.session.reset()
            try:
                expected = record.host.expect(sample)
            except TosacError as error:
                raise TosacError(f"Python cannot run {place}: {error}") from None
            with self._explaining(f"In {place}: ", record.host.manifest):
                self._compare(record, expected)
            self.samples += 1

    @contextlib.contextmanager
    def _explaining(self, place: str, manifest: Manifest) -> Iterator[None]:
        """An error gets what was found before it, and the device's log."""
        device = self.session.device
        try:
            yield
        except TosacError as error:
            if not isinstance(error, Silence):
                reason = str(error)
            elif self.session.has_been_greeted:
                reason = diagnosis.of_silence(error, manifest)
            else:
                reason = diagnosis.of_silence_at_first(error, self._name, device.timeout, bool(device.log))
            lines = [place + reason, *self.findings]
            if device.log:
                lines += ["The device's last text:", *(f"  {line}" for line in device.log)]
            raise TosacError("\n".join(lines)) from None

    def _compare(self, record: MethodRecord, expected: Expected) -> None:
        host = record.host
        call = DeviceCall(record.number, expected.inputs, _SLOWEST_DEVICE * record.latency.known_seconds)
        answer = self._checked(host, self.session.call(call, expected.outputs))
        # Other roundings take many runs to try, and once a call has failed they cannot change the verdict.
        differing = differing_outputs(host, expected, answer.outputs, tries_roundings=not self._has_differed)
        if differing and not self._has_differed:
            self._has_differed = True
            self.findings += self._diagnose(record, call, expected, answer, differing)
        record.add(self.samples, expected, answer, differing)
        for index in set(host.firmware.inexact) - differing:
            if host.firmware.outputs[index].state:
                host.follow(host.firmware.outputs[index], answer.outputs[index])

    def _checked(self, host: HostMethod, answer: Answer) -> Answer:
        if answer.inference.status:
            operators = host.firmware.users_operators
            raise TosacError(diagnosis.of_a_status(answer.inference, host.manifest, operators, self._is_emulated))
        return answer._replace(outputs=[host.as_in_python(index, y) for index, y in enumerate(answer.outputs)])

    def _diagnose(
        self, record: MethodRecord, call: DeviceCall, expected: Expected, answer: Answer, differing: set[int]
    ) -> list[str]:
        if self.wrong_constants:
            return []
        self.wrong_constants = self.session.wrong_constants()
        if self.wrong_constants:
            return [diagnosis.of_constants(self.wrong_constants, changed_later=True)]
        host = record.host
        repeated = self._checked(host, self.session.repeat(call, expected.outputs, syncs_the_cache=False))
        is_right_when_synced = False
        # A repeat can be right by itself, since the cache then holds the same sample. Then a third run proves nothing.
        if answer.inference.npu_jobs and differing_outputs(host, expected, repeated.outputs, tries_roundings=True):
            synced = self._checked(host, self.session.repeat(call, expected.outputs, syncs_the_cache=True))
            is_right_when_synced = not differing_outputs(host, expected, synced.outputs, tries_roundings=True)
        earlier = record.last_outputs
        evidence = diagnosis.Evidence(
            answer.inference,
            is_stale=bool(earlier) and all(_are_equal([earlier[i]], [answer.outputs[i]]) for i in differing),
            is_repeatable=_are_equal(answer.outputs, repeated.outputs),
            is_right_with_a_synced_cache=is_right_when_synced,
            follows_other_calls=self.session.calls_in_the_state > 1,
        )
        return list(diagnosis.of_a_difference(evidence, host.manifest, host.firmware.users_operators))


def _are_equal(ones: Sequence[Array], others: Sequence[Array]) -> bool:
    return all(one.tobytes() == other.tobytes() for one, other in zip(ones, others, strict=True))
