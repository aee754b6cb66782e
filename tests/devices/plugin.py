"""A pytest plugin that registers the stand-in device, and lets the gate's settings name it."""

from gradproof import settings
from tests.devices import standin


def _allowing_standin(wanted, accepts, stored):
    return wanted, lambda names: accepts(["cpu" if name == standin.NAME else name for name in names]), stored


for setting in ("devices", "require-devices"):
    settings._RULES[setting] = _allowing_standin(*settings._RULES[setting])
