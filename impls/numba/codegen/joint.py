"""The kernel that runs several launches as one. Each fills a part of the result, and none reads what another writes.

A task does the same share of every part. Where the parts lie between each other, as the borders of rows do, each cache
line is then written by one core, and while that still has it.
"""

from dispatch.impls.numba.codegen.hooks import call, lesser, quotient, reader
from dispatch.impls.numba.tables import JointTable, PartTable

#: Tasks of the largest part that are done before the others catch up: some 64 KiB, which stays in the L2 cache.
TASKS_AT_ONCE = 4
JOINT_BYTES, PART_BYTES = JointTable.nbytes(), PartTable.nbytes()

joint_table, part_table = reader(JointTable), reader(PartTable)


def run_tasks(address: int, pointers: int, workspace: int, first: int, last: int) -> int:
    table = joint_table(address)
    for start in range(first, last, TASKS_AT_ONCE):
        end, at = lesser(start + TASKS_AT_ONCE, last), address + JOINT_BYTES
        for _ in range(table.parts):
            part = part_table(at)
            low, high = quotient(start * part.tasks, table.tasks), quotient(end * part.tasks, table.tasks)
            if low < high:
                call(part.kernel, at + PART_BYTES, pointers + part.pointers, workspace, low, high)
            at += part.next
    return 0
