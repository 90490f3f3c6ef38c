"""A TCP relay on loopback that delays each byte: relay.py PORT TO_PORT SECONDS_EACH_WAY."""

import asyncio
import contextlib
import sys


async def carry(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float
) -> None:
    """Bytes do not wait for those before them, as on a long cable."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while chunk := await source.read(1 << 16):
            loop.call_later(delay, sink.write, chunk)
    loop.call_later(delay, sink.close)


async def relay(port: int, to_port: int, delay: float) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", to_port)
        await asyncio.gather(
            carry(reader, far_writer, delay), carry(far_reader, writer, delay)
        )

    await (await asyncio.start_server(join, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
