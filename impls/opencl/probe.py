"""Run as a script in a child process: try each OpenCL device, and report in JSON lines.

A device is announced before it is tried, so that the parent knows which one took the process down.
"""

import json
import sys
import warnings

SOURCE = "kernel void run(global int *x) { x[get_global_id(0)] = 3 * get_global_id(0) + 1; }"


def _report(**fields: object) -> None:
    print("\n" + json.dumps(fields), flush=True)


def main(skipped: list[str]) -> None:
    import numpy as np
    import pyopencl as cl

    warnings.simplefilter("ignore")
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        _report(failure=f"no OpenCL driver is installed ({error})")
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
            _report(place=place, name=device.name.strip(), platform=platform.name.strip(), driver=device.driver_version)
            try:
                context = cl.Context([device])
                queue, values = cl.CommandQueue(context), np.zeros(4, np.int32)
                buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, values.nbytes)
                kernel = cl.Kernel(cl.Program(context, SOURCE).build(), "run")
                kernel.set_arg(0, buffer)
                cl.enqueue_nd_range_kernel(queue, kernel, (4,), None)
                cl.enqueue_copy(queue, values, buffer)
                reason = None if values.tolist() == [1, 4, 7, 10] else "a test kernel gave a wrong result"
            except cl.Error as error:
                lines = [line.strip() for line in str(error).splitlines() if line.strip()]
                reason = f"a test kernel failed: {next((line for line in lines if 'error:' in line), lines[0])}"
            _report(place=place, reason=reason)


if __name__ == "__main__":
    main(sys.argv[1:])
