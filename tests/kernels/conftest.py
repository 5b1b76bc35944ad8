"""Which of the operators' tests are sweeps.

A test's time goes to compiling and emulating, once for each target. So only its cases on sm_90 and gfx950 are ordinary
tests, or those on the targets that `sweep_unless_on` names. Every operator has an ordinary test for each vendor, and so
has every variant that is tested for that vendor at all. The cases on a GPU are quick, and all stay.
"""

import os

import pytest

pytest.register_assert_rewrite("moe_harness")

USUAL_TARGETS = "sm_90", "gfx950"
DEVICE_FIXTURES = "device", "any_device", "bf16_device", "most_devices"


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep_unless_on(*targets): its cases on the other emulated targets are sweeps")


def emulated_target(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for fixture in DEVICE_FIXTURES:
        if parameters.get(fixture, "").startswith(("sm_", "gfx")):
            return parameters[fixture]
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(items):
    if "FLYDSL_TEST_TARGETS" in os.environ:  # whoever names targets wants every test on them
        return
    folder = os.path.dirname(__file__)
    for item in items:
        target = emulated_target(item) if item.path.is_relative_to(folder) else None
        marker = item.get_closest_marker("sweep_unless_on")
        if target and target not in (marker.args if marker else USUAL_TARGETS):
            item.add_marker(pytest.mark.sweep)
