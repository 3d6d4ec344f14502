"""Matrix products by NumPy's BLAS, with our epilogue. Threads of ours each take a part of the product."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from dispatch.core import arrays, dtypes, host
from dispatch.core.desc import contiguous
from dispatch.core.implementation import Kernel
from dispatch.core.locks import after_fork
from dispatch.core.problem import Problem
from dispatch.impls import blas_threads
from dispatch.impls.lowering import products
from dispatch.impls.lowering.plan import Plan
from dispatch.impls.lowering.views import view_of
from dispatch.impls.numba import arrange, threads
from dispatch.impls.numba.streaming import Load, Threaded, job_of, load_of

#: The fewest rows or columns in one thread's part.
LEAST_PART = 32


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(host.MAX_THREADS, "dispatch-blas")


after_fork(_executor.cache_clear)


def _multiply(a: np.ndarray, b: np.ndarray, product: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        np.matmul(a, b, out=product)


class Blas(Threaded):
    ops = frozenset({"matmul"})
    algorithm = "blas-"

    def declines(self, problem: Problem) -> str | None:
        if min(desc.ndim for desc in problem.operands[:2]) < 2:
            return "a factor is a vector, which numba:serial and numba:parallel read at the memory's speed"
        return products.unsupported_by_tiles(problem)

    def _epilogue(self, problem: Problem) -> Plan:
        """The product is the tensor after the result."""
        plan, shape = Plan(problem, arrange.Cpu()), problem.result.shape
        views = products.matmul_outputs(plan) | {
            "product": view_of(len(problem.operands) + 1, contiguous(shape, dtypes.F32))
        }
        plan.launch(products.epilogue(plan.signature), shape, views)
        return plan

    def _parts(self, problem: Problem) -> int:
        return max(min(self.threads, max(problem.result.shape[-2:]) // LEAST_PART), 1)

    def loads(self, problem: Problem) -> Sequence[Load]:
        (a, b), result, parts = problem.operands[:2], problem.result, self._parts(problem)
        dtype, (rows, columns) = dtypes.carrier(problem.steps[0].compute), result.shape[-2:]
        batches = result.size // (rows * columns)
        amounts = {
            "vector products": result.size * a.shape[-1] * dtype.itemsize / arrange.vector_bytes(),
            "bytes packed": batches * a.shape[-1] * dtype.itemsize * (max(rows, columns) + parts * min(rows, columns)),
            "products": batches * parts,
            "result elements": result.size,
            "threads handed work": parts * (parts - 1),
            "elements converted": parts * sum(desc.size for desc in (a, b) if desc.dtype != dtype or not desc.dense),
        }
        own = Load(parts, (a.size + b.size + result.size) * dtype.itemsize, amounts)
        return [own, *(load_of(arrange.arrange(launch)) for launch in self._epilogue(problem).launches)]

    def build(self, problem: Problem) -> Kernel:
        plan, shape, parts = self._epilogue(problem), problem.result.shape, self._parts(problem)
        arguments, dtype = len(problem.operands) + 2, dtypes.carrier(problem.steps[0].compute)
        jobs = [job_of(arrange.arrange(launch), arguments) for launch in plan.launches]
        finish, allocate = (
            threads.bind(jobs, arguments, plan.scratch_bytes, self.threads, True),
            arrays.allocator(contiguous(shape, dtype)),
        )
        length, whole = max(shape[-2:]), slice(None)
        cuts = [slice(length * n // parts, length * (n + 1) // parts) for n in range(parts)]
        blocks = [(cut, whole) if shape[-2] >= shape[-1] else (whole, cut) for cut in cuts]

        def kernel(*tensors: np.ndarray) -> None:
            a, b, product = tensors[0].astype(dtype, copy=False), tensors[1].astype(dtype, copy=False), allocate()
            mine, *others = [
                (a[..., rows, :], b[..., columns], product[..., rows, columns]) for rows, columns in blocks
            ]
            with blas_threads.only_one():
                futures = [_executor().submit(_multiply, *part) for part in others]
                try:
                    _multiply(*mine)
                finally:
                    wait(futures)
            for future in futures:
                future.result()
            finish(*tensors, product)

        return kernel
