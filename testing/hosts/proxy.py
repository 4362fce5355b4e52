"""A transparent proxy that closes Plait's control connections when they are idle.

Usage: proxy.py PORT IDLE_SECONDS. It prints a line for each. Its own packets have the mark 1.
"""

import asyncio
import contextlib
import socket
import struct
import sys

SO_ORIGINAL_DST = 80


async def serve(reader, writer):
    destination = writer.get_extra_info("socket").getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
    port, host = struct.unpack("!2xH4s8x", destination)
    loop = asyncio.get_running_loop()
    last_use, is_control = loop.time(), False

    async def copy(source, sink):
        nonlocal last_use, is_control
        with contextlib.suppress(OSError):
            while data := await source.read(65536):
                last_use, is_control = loop.time(), is_control or data.startswith(b"PLAIT")
                sink.write(data)
                await sink.drain()

    async def await_idleness():
        while not is_control or loop.time() - last_use < float(sys.argv[2]):
            await asyncio.sleep(0.02)
        print("closed", port, flush=True)

    onward = socket.socket()
    onward.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)
    onward.setblocking(False)
    with contextlib.closing(writer), contextlib.suppress(OSError):
        await loop.sock_connect(onward, (socket.inet_ntoa(host), port))
        far_reader, far_writer = await asyncio.open_connection(sock=onward)
        jobs = [copy(reader, far_writer), copy(far_reader, writer), await_idleness()]
        _, pending = await asyncio.wait(
            [asyncio.create_task(job) for job in jobs], return_when=asyncio.FIRST_COMPLETED
        )
        for task in pending:
            task.cancel()
        far_writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
