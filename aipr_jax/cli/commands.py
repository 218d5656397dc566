"""The subcommands. They import the library when called, so that `--help` is quick."""

from cyclopts import App, CycloptsError, CycloptsPanel

from aipr_jax.cli import fields, particles, results, rig, spray, training
from aipr_jax.errors import InputError


def _parsing_error(error: CycloptsError) -> object:
    """A settings class's refusal is bad input like any other, though Cyclopts wraps it."""
    if isinstance(error.__cause__, InputError):
        raise error.__cause__
    return CycloptsPanel(error)


app = App(
    name="aipr",
    help="Volumetric PIV, from camera images to particles and velocity; and spray classification.",
    help_format="plaintext",
    error_formatter=_parsing_error,
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_RIG = rig.calibrate, rig.init, rig.check, rig.selfcal
for command in (*_RIG, *particles.COMMANDS, *fields.COMMANDS, *results.COMMANDS, *training.COMMANDS):
    app.command(command)
app.command(spray.app)
