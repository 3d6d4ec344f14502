"""Try each OpenCL device. Run as a script in a child process, it reports in JSON lines.

A device is announced before it is tried, so that the parent knows which one took the process down.
"""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

#: Our kernels need 64-bit integers, which OpenCL's embedded profile may lack.
SOURCE = "kernel void run(global int *x) { const long n = get_global_id(0); x[n] = 3 * n + 1; }"


def trials(skipped: Sequence[str]) -> Iterator[dict[str, Any]]:
    import numpy as np
    import pyopencl as cl

    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        yield {"failure": f"no OpenCL driver is installed ({error})"}
        return
    for platform_number, platform in enumerate(platforms):
        try:
            devices = platform.get_devices()
        except cl.Error:
            continue
        for number, device in enumerate(devices):
            place = f"{platform_number}.{number}"
            if place in skipped:
                continue
            names = {"name": device.name.strip(), "platform": platform.name.strip()}
            yield {"place": place, **names, "driver": device.driver_version}
            try:
                context = cl.Context([device])
                queue, values = cl.CommandQueue(context), np.zeros(4, np.int32)
                buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, values.nbytes)
                kernel = cl.Kernel(cl.Program(context, SOURCE).build(cache_dir=False), "run")
                kernel.set_arg(0, buffer)
                cl.enqueue_nd_range_kernel(queue, kernel, (4,), None)
                cl.enqueue_copy(queue, values, buffer)
                reason = None if values.tolist() == [1, 4, 7, 10] else "a test kernel gave a wrong result"
            except cl.Error as error:
                lines = [line.strip() for line in str(error).splitlines() if line.strip()]
                reason = f"a test kernel failed: {next((line for line in lines if 'error:' in line), lines[0])}"
            yield {"place": place, "reason": reason}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for report in trials(sys.argv[1:]):
        print("\n" + json.dumps(report), flush=True)
