"""Has a GPU test's results come from the generated fast path, which otherwise serves only a repeated launch.

Launching twice would spoil a kernel that accumulates. So the slow path is stopped once it has left its plan, and the
call is made again. What can have no plan still runs slowly: a kernel that prints or asserts, a launch that is being
taped, and one whose grid is neither an int nor a tuple.
"""

import contextvars
import inspect

from flydsl.runtime.launch.kernel import Kernel

_is_second_attempt = contextvars.ContextVar("is_second_attempt", default=False)


class _Planned(Exception):
    pass


def launch_by_the_fast_path(patch):
    leave_plan = Kernel._leave_plan
    launch = Kernel._launch

    def leave_plan_and_stop(kernel, call, *rest):
        leave_plan(kernel, call, *rest)
        if isinstance(call.grid, int | tuple):
            raise _Planned

    def plan_and_try_again(kernel, grid, arguments):
        assert not _is_second_attempt.get(), f"the fast path of {kernel} missed the plan that was just left for it"
        try:
            return launch(kernel, grid, arguments)
        except _Planned:
            bound = inspect.BoundArguments(kernel._signature, arguments)
        token = _is_second_attempt.set(True)
        try:
            return kernel._paths.launch(grid, *bound.args, **bound.kwargs)
        finally:
            _is_second_attempt.reset(token)

    patch.setattr(Kernel, "_leave_plan", leave_plan_and_stop)
    patch.setattr(Kernel, "_launch", plan_and_try_again)
