"""The line to a device."""

import contextlib
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from tosac_schemas.errors import TosacError


@runtime_checkable
class Link(Protocol):
    """As much of a pyserial port as is used."""

    timeout: float | None

    def read(self, size: int, /) -> bytes:
        """What has come within `timeout`, which may be nothing."""

    def write(self, data: bytes, /) -> object: ...


@contextlib.contextmanager
def open_serial(url: str, baud: int, write_timeout: float) -> Iterator[Link]:
    try:
        import serial
    except ModuleNotFoundError:
        raise TosacError('A serial port needs pyserial. Run `pip install "tosac[serial]"`.') from None
    try:
        port = serial.serial_for_url(url, baudrate=baud, do_not_open=True)
        port.write_timeout = None if url.startswith("rfc2217:") else write_timeout  # That kind refuses one.
        port.open()
    except (OSError, ValueError, OverflowError) as error:
        raise TosacError(
            f"Cannot open {url}: {str(error).rstrip('.')}. The device is a serial port such as /dev/ttyACM0 or COM3, "
            "a URL that pyserial opens, or qemu. `python -m serial.tools.list_ports` lists the ports."
        ) from None
    with contextlib.closing(port):
        yield port
